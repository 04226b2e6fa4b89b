//! The dashboard's files. They hold no figures, so anyone may have them: the page asks for the token.

/// A file that is built into the binary.
pub struct Asset {
    pub media_type: &'static str,
    pub text: &'static str,
}

/// Nothing but our own files, no inline code, no markup made from strings, and no framing.
pub const CONTENT_SECURITY_POLICY: &str = "default-src 'none'; script-src 'self'; \
    style-src 'self'; img-src 'self'; connect-src 'self'; base-uri 'none'; form-action 'none'; \
    frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'";

pub const PAGE: Asset = Asset {
    media_type: "text/html; charset=utf-8",
    text: include_str!("index.html"),
};

/// What the page loads.
pub fn file(path: &str) -> Option<&'static Asset> {
    const SCRIPT: &str = "text/javascript; charset=utf-8";
    macro_rules! entry {
        ($name:literal, $media_type:expr) => {
            (
                $name,
                Asset {
                    media_type: $media_type,
                    text: include_str!($name),
                },
            )
        };
    }
    static FILES: [(&str, Asset); 7] = [
        entry!("api.js", SCRIPT),
        entry!("keys.js", SCRIPT),
        entry!("page.js", SCRIPT),
        entry!("rules.js", SCRIPT),
        entry!("view.js", SCRIPT),
        entry!("page.css", "text/css; charset=utf-8"),
        entry!("icon.svg", "image/svg+xml"),
    ];
    let name = path.strip_prefix("/dashboard/")?;
    let found = FILES.iter().find(|(own, _)| *own == name);
    found.map(|(_, asset)| asset)
}
