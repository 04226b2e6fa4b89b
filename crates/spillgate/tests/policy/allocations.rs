//! The decision path stays off the heap.
#![expect(unsafe_code, reason = "counting allocations takes a global allocator")]

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use http::HeaderMap;
use spillgate::policy::{Call, Mode};

use crate::support::*;

thread_local! {
    static ALLOCATIONS: Cell<usize> = const { Cell::new(0) };
}

struct Counting;

// SAFETY: every call is passed on to the system allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller keeps the same contract.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the caller keeps the same contract.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// Allocations in one run of `work`, once a first run has warmed things up.
fn allocations(mut work: impl FnMut()) -> usize {
    work();
    let before = ALLOCATIONS.get();
    work();
    ALLOCATIONS.get() - before
}

#[test]
fn only_the_headers_allocate() {
    // The headers of several limits wait in a box, which keeps a response's future small.
    for (limit, expected) in [("'100/s'", 1), ("['100/s', '1000/h']", 2)] {
        let site = Site::with_rule(&format!(
            "limit = {limit}
             match = {{ host = 'a.test', path = '/users/{{id}}' }}
             key = ['header:x-key', 'path:id']
             exempt_keys = 'a,b'"
        ));
        let sent = request("/users/7?a=b")
            .with("host", "A.test:80")
            .with("x-key", "k");
        let enforcer = site.gate.current();
        let decide = || now(enforcer.decide_request(&sent.view(), Mode::Wait)).unwrap();
        assert_eq!(allocations(|| assert!(decide().decision().is_some())), 0);

        let call = [Call::new("r", &["k", "7"])];
        assert_eq!(
            allocations(|| assert!(site.call(&call, Mode::Check).is_some())),
            0
        );

        let mut headers = HeaderMap::with_capacity(4);
        let with_headers = || {
            headers.clear();
            decide().headers().apply(&mut headers);
        };
        assert_eq!(allocations(with_headers), expected);
    }
}

#[cfg(feature = "tower")]
#[test]
fn the_layer_allocates_only_its_header_unless_asked_for_the_decision() {
    use spillgate::http::RateLimitLayer;
    use tower::{Layer, ServiceExt, service_fn};

    let echo = service_fn(async |request: http::Request<String>| {
        let mut response = http::Response::new(String::new());
        *response.headers_mut() = request.into_parts().0.headers;
        Ok::<_, std::convert::Infallible>(response)
    });
    let plain = RateLimitLayer::from(Site::with_rule("limit = '100/s'").gate);
    let limit = "50/s".parse().unwrap();
    for (layer, expected) in [
        (plain.clone(), 1),
        (plain.clone().with_limit(move |_| Some(limit)), 1),
        (plain.with_decision_extension(), 2),
    ] {
        let mut requests = Vec::from_iter((0..2).map(|_| {
            let mut request = crate::layer::get_from(1, "/");
            request.headers_mut().reserve(4);
            request
        }));
        let call = || drop(now(layer.layer(echo).oneshot(requests.pop().unwrap())));
        assert_eq!(allocations(call), expected);
    }
}
