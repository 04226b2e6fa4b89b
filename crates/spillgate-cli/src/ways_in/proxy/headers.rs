//! What a proxy owes to headers: those about one connection go no further, and those that say who
//! the client is are written by us.

use std::net::IpAddr;

use http::header::{
    CONNECTION, CONTENT_LENGTH, CONTENT_TYPE, COOKIE, Entry, HOST, TE, TRANSFER_ENCODING, UPGRADE,
};
use http::uri::PathAndQuery;
use http::{HeaderMap, HeaderName, HeaderValue, Method, StatusCode, Version, request, response};
use smallvec::SmallVec;

use super::failure::Failure;
use crate::runtime::problem::Problem;

const FORWARDED_FOR: HeaderName = HeaderName::from_static("x-forwarded-for");
const FORWARDED_HOST: HeaderName = HeaderName::from_static("x-forwarded-host");
const FORWARDED_PROTO: HeaderName = HeaderName::from_static("x-forwarded-proto");
const REAL_IP: HeaderName = HeaderName::from_static("x-real-ip");

/// The other end of a client's connection, with its header values made once.
pub struct Peer {
    pub address: IpAddr,
    text: HeaderValue,
    scheme: HeaderValue,
}

impl Peer {
    pub fn new(address: IpAddr, is_tls: bool) -> Self {
        Self {
            address,
            text: value_of(address.to_string()),
            scheme: HeaderValue::from_static(if is_tls { "https" } else { "http" }),
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Role {
    EndToEnd,
    HopByHop,
    /// Hop-by-hop too, but rules may match on it, so it stays until the policy has seen it.
    Upgrade,
    /// Says who the client is, or how it reached us: believed only from a trusted proxy.
    Claim,
    /// A claim that even trusted proxies let through from their clients unchecked.
    Unchecked,
}

fn role(name: &str) -> Role {
    match name {
        "connection" | "keep-alive" | "proxy-connection" | "proxy-authenticate"
        | "proxy-authorization" | "te" | "transfer-encoding" | "http2-settings"
        // hyper answers it, once the request is admitted.
        | "expect" => Role::HopByHop,
        "upgrade" => Role::Upgrade,
        // CGI makes the variable HTTP_PROXY of `Proxy`.
        "forwarded" | "proxy" => Role::Unchecked,
        "x-real-ip" | "client-ip" | "x-client-ip" | "true-client-ip" | "x-cluster-client-ip"
        | "cf-connecting-ip" | "fastly-client-ip" | "x-envoy-external-address" | "x-forwarded"
        | "forwarded-for" | "x-original-forwarded-for" => Role::Claim,
        _ if name.starts_with("x-forwarded-") => Role::Claim,
        // CGI, WSGI and Rack read `X_Real_IP` as `X-Real-IP`.
        _ if name.bytes().any(|b| b == b'_') && role(&name.replace('_', "-")) != Role::EndToEnd => {
            Role::Unchecked
        }
        _ => Role::EndToEnd,
    }
}

/// What one pass over a message's header names found. Most messages need no second one.
#[derive(Clone, Copy, Default)]
pub struct Survey {
    has_hop_by_hop: bool,
    has_upgrade: bool,
    has_claims: bool,
    is_websocket: bool,
}

impl Survey {
    fn of(headers: &HeaderMap) -> Self {
        let mut survey = Self::default();
        for name in headers.keys() {
            match role(name.as_str()) {
                Role::EndToEnd => {}
                Role::HopByHop => survey.has_hop_by_hop = true,
                Role::Upgrade => survey.has_upgrade = true,
                Role::Claim | Role::Unchecked => survey.has_claims = true,
            }
        }
        survey
    }

    /// Whether the message asks for, or agrees to, a WebSocket. No other upgrade is passed on: one
    /// to HTTP/2 would carry requests past the policy.
    pub fn is_websocket(self) -> bool {
        self.is_websocket
    }

    /// Returns false if the body has a transfer coding that has not been undone.
    fn strip_hop_by_hop(&mut self, headers: &mut HeaderMap, may_upgrade: bool) -> bool {
        if !self.has_hop_by_hop {
            return true;
        }
        let is_decoded = (items(headers, &TRANSFER_ENCODING).enumerate())
            .all(|(position, coding)| position == 0 && is(coding, "chunked"));
        self.is_websocket = may_upgrade
            && items(headers, &CONNECTION).any(|it| is(it, "upgrade"))
            && items(headers, &UPGRADE).any(|it| is(it, "websocket"));

        let named = items(headers, &CONNECTION)
            .filter(|it| !is(it, "keep-alive") && !is(it, "close"))
            .filter_map(|it| HeaderName::from_bytes(it).ok())
            // Naming these must not be a way to hide the client, the host or the body's end.
            .filter(|name| name != HOST && name != CONTENT_LENGTH)
            .filter(|name| role(name.as_str()) == Role::EndToEnd);
        for name in named.collect::<Vec<_>>() {
            headers.remove(name);
        }
        remove_where(headers, |role| role == Role::HopByHop);
        is_decoded
    }

    /// Leaves a WebSocket's upgrade, and no other.
    fn settle_upgrade(self, headers: &mut HeaderMap) {
        if self.is_websocket {
            headers.insert(CONNECTION, HeaderValue::from_static("upgrade"));
            headers.insert(UPGRADE, HeaderValue::from_static("websocket"));
        } else if self.has_upgrade {
            headers.remove(UPGRADE);
        }
    }
}

/// Leaves the request with one `Host`, a path for its target, and no header about the connection
/// but `Upgrade`.
pub fn normalize_request(head: &mut request::Parts, has_body: bool) -> Result<Survey, Problem> {
    if head.method == Method::CONNECT {
        let detail = "CONNECT is not supported.";
        return Err(Problem::new(StatusCode::NOT_IMPLEMENTED, detail));
    }
    settle_host(head)?;
    let headers = &mut head.headers;
    // Browsers say this with every request, and it is quicker to remove by itself.
    if let Entry::Occupied(lines) = headers.entry(CONNECTION)
        && lines.iter().all(|it| is(it.as_bytes(), "keep-alive"))
    {
        lines.remove();
    }
    let mut survey = Survey::of(headers);
    let takes_trailers = survey.has_hop_by_hop && items(headers, &TE).any(|it| is(it, "trailers"));
    if !survey.strip_hop_by_hop(headers, head.version == Version::HTTP_11 && !has_body) {
        let detail = "No transfer coding but chunked is supported.";
        return Err(Problem::new(StatusCode::NOT_IMPLEMENTED, detail));
    }
    if takes_trailers {
        headers.insert(TE, HeaderValue::from_static("trailers"));
    }
    if head.version == Version::HTTP_2 {
        join_cookies(headers);
    }
    Ok(survey)
}

fn settle_host(head: &mut request::Parts) -> Result<(), Problem> {
    let mut hosts = head.headers.get_all(HOST).iter();
    let (header, None) = (hosts.next(), hosts.next()) else {
        return Err(Problem::invalid("The request has two Host headers."));
    };
    let authority = head.uri.authority().map(|it| it.as_str().as_bytes());
    let is_valid = match authority.or(header.map(HeaderValue::as_bytes)) {
        Some(host) => {
            let is_fit = |b: &u8| b.is_ascii_alphanumeric() || b"-._:[]~%".contains(b);
            !host.is_empty() && host.iter().all(is_fit)
        }
        None => head.version == Version::HTTP_10,
    };
    if !is_valid {
        return Err(Problem::invalid("The request names no valid host."));
    }
    let path = head.uri.path();
    if !(path.starts_with('/') || path == "*" && head.method == Method::OPTIONS) {
        return Err(Problem::invalid("The request's target is not a path."));
    }
    if let Some(authority) = head.uri.authority() {
        (head.headers).insert(HOST, value_of(authority.to_string()));
        // In "http://host?query" the path is implied, and only `Display` writes it out.
        let target = head.uri.path_and_query().map(ToString::to_string);
        let target = target.and_then(|target| PathAndQuery::try_from(target).ok());
        head.uri = target.map(Into::into).unwrap_or_default();
    }
    Ok(())
}

/// HTTP/2 may split `Cookie` into several fields, which HTTP/1.1 does not allow.
fn join_cookies(headers: &mut HeaderMap) {
    let cookies = headers.get_all(COOKIE);
    if cookies.iter().nth(1).is_some() {
        let pieces: Vec<_> = cookies.iter().map(HeaderValue::as_bytes).collect();
        headers.insert(COOKIE, value_of(pieces.join(&b"; "[..])));
    }
}

/// Readies an admitted request for the upstream, and says who the client is. `vouched_for` is the
/// client's address if the peer is a trusted proxy.
pub fn add_forwarding(
    headers: &mut HeaderMap,
    survey: Survey,
    peer: &Peer,
    vouched_for: Option<IpAddr>,
) {
    survey.settle_upgrade(headers);
    if survey.has_claims {
        remove_where(headers, |role| {
            role == Role::Unchecked || role == Role::Claim && vouched_for.is_none()
        });
    }
    let (chain, client) = match vouched_for {
        // Entries left of the client's are its own invention, so they are not passed on.
        Some(client) if client != peer.address => (
            value_of(format!("{client}, {}", peer.address)),
            value_of(client.to_string()),
        ),
        _ => (peer.text.clone(), peer.text.clone()),
    };
    headers.insert(FORWARDED_FOR, chain);
    headers.insert(REAL_IP, client);
    (headers.entry(FORWARDED_PROTO)).or_insert_with(|| peer.scheme.clone());
    if let Some(host) = headers.get(HOST).cloned() {
        headers.entry(FORWARDED_HOST).or_insert(host);
    }
}

/// Some servers merge a request's trailers into its headers.
pub fn clean_trailers(trailers: &mut HeaderMap) {
    remove_where(trailers, |role| role != Role::EndToEnd);
}

/// Leaves the response with nothing that describes the upstream's connection.
pub fn normalize_response(head: &mut response::Parts) -> Result<Survey, Failure> {
    // hyper lowers it for a client that needs that.
    head.version = Version::HTTP_11;
    let mut survey = Survey::of(&head.headers);
    let may_upgrade = head.status == StatusCode::SWITCHING_PROTOCOLS;
    if survey.strip_hop_by_hop(&mut head.headers, may_upgrade) {
        survey.settle_upgrade(&mut head.headers);
        Ok(survey)
    } else {
        Err(Failure::Unfit("used a transfer coding other than chunked"))
    }
}

pub fn is_event_stream(headers: &HeaderMap) -> bool {
    media_type_starts_with(headers, "text/event-stream")
}

pub fn is_grpc(headers: &HeaderMap) -> bool {
    media_type_starts_with(headers, "application/grpc")
}

fn media_type_starts_with(headers: &HeaderMap, prefix: &str) -> bool {
    let media_type = headers.get(CONTENT_TYPE).map(HeaderValue::as_bytes);
    (media_type.and_then(|it| it.get(..prefix.len()))).is_some_and(|start| is(start, prefix))
}

fn remove_where(headers: &mut HeaderMap, is_unwanted: impl Fn(Role) -> bool) {
    let unwanted = (headers.keys()).filter(|name| is_unwanted(role(name.as_str())));
    for name in unwanted.cloned().collect::<SmallVec<[_; 4]>>() {
        headers.remove(name);
    }
}

/// The members of a comma-separated list, over all its lines.
pub fn items<'a>(
    headers: &'a HeaderMap,
    name: &HeaderName,
) -> impl Iterator<Item = &'a [u8]> + use<'a> {
    let lines = headers.get_all(name).into_iter();
    lines.flat_map(|line| members(line.as_bytes()))
}

pub fn members(line: &[u8]) -> impl Iterator<Item = &[u8]> {
    let items = line.split(|&b| b == b',').map(<[u8]>::trim_ascii);
    items.filter(|item| !item.is_empty())
}

pub fn is(item: &[u8], word: &str) -> bool {
    item.eq_ignore_ascii_case(word.as_bytes())
}

/// For text made of addresses, host names and other header values.
pub fn value_of(text: impl AsRef<[u8]>) -> HeaderValue {
    HeaderValue::from_bytes(text.as_ref()).expect("it has no control characters")
}
