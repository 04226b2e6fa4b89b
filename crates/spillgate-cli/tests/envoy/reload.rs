//! Changing the files under a running server.

use std::fs;

use crate::support::*;

const RELOADED: &str = "Envoy's limits reloaded";

#[test]
fn a_change_keeps_usage_and_a_broken_one_keeps_the_old_limits() {
    let mut server = serve("- { key: user, <2> }", &[]);
    let folder = server.directory.path().join("limits");
    let write = |name: &str, text: &str| {
        fs::write(folder.join(".new"), text).unwrap();
        fs::rename(folder.join(".new"), folder.join(name)).unwrap();
    };
    assert_eq!(ask(&server, "user=a"), "200 ok:1/2");

    write(
        "d.yaml",
        &file("- { key: first, <1> }\n- { key: user, <9> }"),
    );
    server.process.await_output(RELOADED, 1);
    assert_eq!(ask(&server, "user=a"), "200 ok:7/9");

    write("e.yaml", "domain: e\ndescriptors: 5");
    server
        .process
        .await_output("keeping Envoy's old limits: limits/e.yaml:2", 1);
    assert_eq!(ask(&server, "user=a"), "200 ok:6/9");

    write("e.yaml", "domain: e");
    server.process.await_output("2 limits in 2 domains", 1);
    fs::remove_file(folder.join("d.yaml")).unwrap();
    server.process.await_output("0 limits in 1 domain", 1);
    assert_eq!(ask(&server, "user=a"), "200 -");

    fs::remove_file(folder.join("e.yaml")).unwrap();
    server
        .process
        .await_output("keeping Envoy's old limits: limits holds no files", 1);
}

#[cfg(unix)]
#[test]
fn a_config_map_is_read_once_and_followed() {
    use std::os::unix::fs::symlink;
    use std::path::Path;

    fn publish(folder: &Path, count: u32) {
        let version = format!("..version{count}");
        fs::create_dir(folder.join(&version)).unwrap();
        let text = file(&format!("- {{ key: user, <{count}> }}"));
        fs::write(folder.join(&version).join("d.yaml"), text).unwrap();
        symlink(version, folder.join("..data_tmp")).unwrap();
        fs::rename(folder.join("..data_tmp"), folder.join("..data")).unwrap();
    }
    let mut server = serve_with("", |_, directory| {
        let folder = directory.join("limits");
        publish(&folder, 2);
        fs::remove_file(folder.join("d.yaml")).unwrap();
        symlink("..data/d.yaml", folder.join("d.yaml")).unwrap();
    });
    assert_eq!(ask(&server, "user=a"), "200 ok:1/2");
    publish(&server.directory.path().join("limits"), 5);
    server.process.await_output(RELOADED, 1);
    assert_eq!(ask(&server, "user=a"), "200 ok:3/5");
    server.process.signal("HUP");
    server.process.await_output(RELOADED, 2);
}

#[cfg(target_os = "linux")]
#[test]
fn a_file_is_not_read_until_its_writer_has_closed_it() {
    use std::io::Write;

    let mut server = serve("- { key: user, <2> }", &[]);
    let mut writer = fs::File::create(server.directory.path().join("limits/d.yaml")).unwrap();
    writer.write_all(file("").as_bytes()).unwrap();
    server.process.await_output("still open for writing", 1);
    assert_eq!(ask(&server, "user=a"), "200 ok:1/2");
    drop(writer);
    server.process.await_output(RELOADED, 1);
    assert_eq!(ask(&server, "user=a"), "200 -");
}
