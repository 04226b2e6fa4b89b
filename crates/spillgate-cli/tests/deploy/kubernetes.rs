//! deploy/kubernetes.

use std::fs;
use std::net::SocketAddr;

use saphyr_parser::{Event, Parser};
use serde_json::Value;

use crate::common::{Client, Process, Request, eventually, reserve_port, shipped};
use crate::{Host, TOKEN, docker, post, slowed, stop};

/// The Secret that docs/install.md has the user make.
const SECRET: [(&str, &str); 3] = [
    ("token", TOKEN),
    ("store-secret", "5ec2e7"),
    ("redis-password", "9a55"),
];

/// The next YAML node, with every scalar as a string; `None` at the end of a collection.
fn node<'a>(events: &mut impl Iterator<Item = Event<'a>>) -> Option<Value> {
    Some(match events.next()? {
        Event::Scalar(text, ..) => text.as_ref().into(),
        Event::SequenceStart(..) => std::iter::from_fn(|| node(events)).collect(),
        Event::MappingStart(..) => {
            std::iter::from_fn(|| Some((text(&node(events)?).to_owned(), node(events)?))).collect()
        }
        Event::SequenceEnd | Event::MappingEnd => return None,
        _ => return node(events),
    })
}

#[track_caller]
fn text(value: &Value) -> &str {
    value.as_str().expect("a scalar")
}

fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

#[track_caller]
fn named<'a>(items: &'a Value, name: &Value) -> &'a Value {
    let found = list(items).iter().find(|item| item["name"] == *name);
    found.unwrap_or_else(|| panic!("no {name} in {items}"))
}

fn object(kind: &str, name: &str) -> Value {
    let files = ["kubernetes/spillgate.yaml", "kubernetes/redis.yaml"].map(shipped);
    let files = files.join("---\n");
    let mut events = Parser::new_from_str(&files).map(|event| event.unwrap().0);
    std::iter::from_fn(|| node(&mut events))
        .find(|object| object["kind"] == kind && object["metadata"]["name"] == name)
        .unwrap_or_else(|| panic!("no {kind} {name}"))
}

/// One replica of a workload, which has one container with one port.
struct Pod {
    host: Host,
    container: Value,
    address: SocketAddr,
    _reserved: socket2::Socket,
}

impl Pod {
    fn new(workload: &Value) -> Self {
        let spec = &workload["spec"]["template"]["spec"];
        let container = spec["containers"][0].clone();
        let (mut host, (address, _reserved)) = (Host::new(), reserve_port());
        let port = text(&container["ports"][0]["containerPort"]);
        host.stand_in(format!("0.0.0.0:{port}"), address);
        if container["name"] == "redis" {
            host.stand_in("0.0.0.0", address.ip());
            host.stand_in(port, address.port());
        }
        for mount in list(&container["volumeMounts"]) {
            fs::create_dir_all(host.path(text(&mount["mountPath"]))).unwrap();
        }
        for volume in list(&spec["volumes"]) {
            let directory = text(&named(&container["volumeMounts"], &volume["name"])["mountPath"]);
            let map = object("ConfigMap", text(&volume["configMap"]["name"]));
            for (name, content) in map["data"].as_object().unwrap() {
                host.write(&format!("{directory}/{name}"), &slowed(text(content)));
            }
        }
        Self {
            host,
            container,
            address,
            _reserved,
        }
    }

    /// Starts the container as the kubelet would: over the image's settings, expanding `$(NAME)`.
    fn start(&self) -> Process {
        let expand = |value: &Value, variables: &[(String, String)]| {
            (variables.iter()).fold(text(value).to_owned(), |text, (name, value)| {
                text.replace(&format!("$({name})"), value)
            })
        };
        let mut variables = Vec::new();
        for entry in list(&self.container["env"]) {
            let value = match entry["valueFrom"]["secretKeyRef"]["key"].as_str() {
                Some(key) => SECRET.iter().find(|it| it.0 == key).expect(key).1.into(),
                None => expand(&entry["value"], &variables),
            };
            variables.push((text(&entry["name"]).into(), value));
        }
        let words = ["command", "args"].map(|field| list(&self.container[field]));
        let mut words = Vec::from_iter(words.concat().iter().map(|it| expand(it, &variables)));
        if text(&self.container["image"]).starts_with("spillgate:") {
            words.splice(..0, docker::words("ENTRYPOINT"));
            variables.splice(..0, docker::variables());
        }
        let mut process = self.host.spawn(&words, &variables);
        process.await_port(self.address);
        process
    }

    /// As the kubelet asks: by the pod's address, with no token.
    fn passes(&self, probe: &str) -> bool {
        let call = &self.container[probe]["httpGet"];
        assert_eq!(call["port"], self.container["ports"][0]["name"]);
        let request = Request::get(text(&call["path"])).header("Host", "10.244.0.7:8080");
        Client::connect(self.address).send(&request).status == 200
    }
}

/// The `NAME:PORT` of the workload's Service, which must lead to its pods.
fn service_address(workload: &Value) -> String {
    let (name, pod) = (&workload["metadata"]["name"], &workload["spec"]["template"]);
    let service = &object("Service", text(name))["spec"];
    assert_eq!(service["selector"], pod["metadata"]["labels"]);
    let port = &service["ports"][0];
    named(&pod["spec"]["containers"][0]["ports"], &port["targetPort"]);
    format!("{}:{}", text(name), text(&port["port"]))
}

#[test]
fn the_service_and_the_image_are_those_of_the_manual() {
    let deployment = object("Deployment", "spillgate");
    assert_eq!(service_address(&deployment), "spillgate:8080");
    let image = &deployment["spec"]["template"]["spec"]["containers"][0]["image"];
    assert_eq!(image, concat!("spillgate:", env!("CARGO_PKG_VERSION")));
}

#[test]
#[ignore = "needs redis-server: run scripts/test"]
fn three_replicas_share_a_limit_through_a_restart_of_redis() {
    let stateful_set = object("StatefulSet", "spillgate-redis");
    let deployment = object("Deployment", "spillgate");
    assert_eq!(deployment["spec"]["replicas"], "3");
    let redis_pod = Pod::new(&stateful_set);
    let mut pods = [(); 3].map(|()| Pod::new(&deployment));
    for pod in &mut pods {
        (pod.host).stand_in(service_address(&stateful_set), redis_pod.address);
    }
    let all_pass = |probe| pods.iter().all(|pod| pod.passes(probe));
    // A loaded machine can make Redis seem away for a moment.
    let exact = |pod: &Pod, target: &str| {
        eventually("an answer from Redis", || {
            let answer = post(pod.address, target).json();
            answer["degraded"].is_null().then_some(answer)
        })
    };

    // Nothing orders the start of pods.
    let mut replicas = pods.each_ref().map(Pod::start);
    assert!(all_pass("livenessProbe"));
    assert!(!pods.iter().any(|pod| pod.passes("readinessProbe")));
    let redis = redis_pod.start();
    eventually("readiness", || all_pass("readinessProbe").then_some(()));

    let stranger = Request::post("/v1/check?key=alice").body("");
    assert_eq!(Client::connect(pods[0].address).send(&stranger).status, 401);
    exact(&pods[0], "/v1/check?key=alice&cost=100");
    for pod in &pods[1..] {
        assert_eq!(exact(pod, "/v1/peek?key=alice")["allowed"], false);
    }

    stop(redis);
    let answer = post(pods[0].address, "/v1/check?key=bob").json();
    assert_eq!(answer["degraded"], true);
    assert!(all_pass("livenessProbe") && all_pass("readinessProbe"));
    let _redis = redis_pod.start();
    assert_eq!(exact(&pods[2], "/v1/peek?key=alice")["allowed"], false);

    replicas[0].signal("TERM");
    eventually("the drain", || {
        (!pods[0].passes("readinessProbe")).then_some(())
    });
    assert!(replicas[0].await_exit().success());
    // Its root is read-only.
    assert!(!pods[0].host.path("/var").exists());
}
