//! Where the state is saved if `--state` does not say.

use std::ffi::OsString;
use std::net::SocketAddr;
use std::path::PathBuf;

/// The directory that systemd made for the service, or ours in the user's state directory.
pub fn default_directory(
    variable: impl Fn(&str) -> Option<OsString>,
    home: Option<PathBuf>,
) -> Option<PathBuf> {
    let of_service = variable("STATE_DIRECTORY").and_then(|all| std::env::split_paths(&all).next());
    let of_user = variable("XDG_STATE_HOME").map(|base| PathBuf::from(base).join("spillgate"));
    let in_home = home.map(|home| home.join(".local/state/spillgate"));
    // As the XDG specification says, an empty or relative value counts as none.
    let mut choices = [of_service, of_user, in_home].into_iter().flatten();
    choices.find(|directory| directory.is_absolute())
}

/// Without a colon, which some file systems refuse.
pub fn default_name(listen: SocketAddr) -> String {
    let host = listen.ip().to_string().replace(':', "_");
    format!("{host}_{}.state", listen.port())
}

#[cfg(all(test, unix))]
mod tests {
    use super::*;

    #[test]
    fn the_default_directory_is_the_first_that_is_absolute() {
        let directory = |service: &str, user: &str, home: Option<&str>| {
            let variable = |name: &str| match name {
                "STATE_DIRECTORY" => Some(service.into()),
                _ => Some(user.into()),
            };
            default_directory(variable, home.map(PathBuf::from))
        };
        assert_eq!(directory("/a:/b", "/x", Some("/h")), Some("/a".into()));
        assert_eq!(directory("", "/x", Some("/h")), Some("/x/spillgate".into()));
        let in_home = Some("/h/.local/state/spillgate".into());
        assert_eq!(directory("", "relative", Some("/h")), in_home);
        assert_eq!(directory("", "", Some("")), None);
        assert_eq!(directory("", "", None), None);
    }

    #[test]
    fn each_address_has_a_name() {
        let name = |address: &str| default_name(address.parse().unwrap());
        assert_eq!(name("127.0.0.1:8080"), "127.0.0.1_8080.state");
        assert_eq!(name("[::1]:8080"), "__1_8080.state");
    }
}
