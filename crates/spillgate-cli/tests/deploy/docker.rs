//! deploy/docker/Dockerfile.

use std::fs;

use crate::common::{reserve_port, shipped};
use crate::{Host, TOKEN, post, stop, variable};

/// The arguments of each instruction of this name in the last stage.
fn instructions(name: &str) -> Vec<String> {
    let file = shipped("docker/Dockerfile");
    let stage = file.rsplit("\nFROM ").next().unwrap();
    let arguments = (stage.lines()).filter_map(|line| line.strip_prefix(name)?.strip_prefix(' '));
    arguments.map(String::from).collect()
}

/// The words of `ENTRYPOINT` or `CMD`.
pub fn words(name: &str) -> Vec<String> {
    serde_json::from_str(&instructions(name)[0]).unwrap()
}

pub fn variables() -> Vec<(String, String)> {
    instructions("ENV").iter().map(|it| variable(it)).collect()
}

#[test]
fn a_new_container_on_the_same_volume_keeps_usage() {
    let (mut host, (address, _reserved)) = (Host::new(), reserve_port());
    host.stand_in(format!("0.0.0.0:{}", instructions("EXPOSE")[0]), address);
    let volume = &instructions("VOLUME")[0];
    fs::create_dir_all(host.path(volume)).unwrap();
    let line = [words("ENTRYPOINT"), words("CMD")].concat();
    let mut variables = variables();
    variables.push(variable("SPILLGATE_LIMIT=1/day"));
    variables.push(variable(&format!("SPILLGATE_TOKEN={TOKEN}")));

    for status in [200, 429] {
        let container = host.serve(&line, &variables);
        assert_eq!(post(address, "/v1/check?key=alice").status, status);
        stop(container);
        assert!(host.has_files_in(volume));
    }
}

#[test]
fn the_user_is_not_root_and_owns_the_volume() {
    let user = &instructions("USER")[0];
    let user: u32 = user.split(':').next().unwrap().parse().unwrap();
    assert_ne!(user, 0);
    let (owner, volume) = (format!("--owner {user} "), &instructions("VOLUME")[0]);
    let makes_it = |line: &String| line.contains(&owner) && line.ends_with(volume);
    assert!(instructions("RUN").iter().any(makes_it));
}
