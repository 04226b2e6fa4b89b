//! Servers that imitate Redis may run scripts in Lua 5.4, whose numbers are of two kinds. So the
//! calls that Redis gets from the generated timelines are run there too, by `lua54.lua`.

use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::process::{Command, Stdio};
use std::sync::{Arc, Mutex};
use std::thread;

use redis::{FromRedisValue, Parser, cmd};
use spillgate_test_servers::redis::Server;

use crate::bed::Bed;
use crate::shared::{long_runs, timelines};

type Recordings = Arc<Mutex<Vec<Vec<u8>>>>;

/// A way to the server that keeps what each client sends.
fn recorder(server: &Server) -> (String, Recordings) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("redis://{}", listener.local_addr().unwrap());
    let (address, recordings) = (server.url().replace("redis://", ""), Recordings::default());
    let kept = Arc::clone(&recordings);
    thread::spawn(move || {
        for (index, client) in listener.incoming().enumerate() {
            let (client, server) = (client.unwrap(), TcpStream::connect(&address).unwrap());
            let [mut from, mut to] = [&server, &client].map(|it| it.try_clone().unwrap());
            from.set_nodelay(true).and(to.set_nodelay(true)).unwrap();
            thread::spawn(move || io::copy(&mut from, &mut to));
            let kept = Arc::clone(&kept);
            kept.lock().unwrap().push(Vec::new());
            thread::spawn(move || {
                let mut bytes = [0; 1 << 16];
                while let Ok(length @ 1..) = (&client).read(&mut bytes) {
                    kept.lock().unwrap()[index].extend(&bytes[..length]);
                    let _ = (&server).write_all(&bytes[..length]);
                }
                server.shutdown(Shutdown::Both)
            });
        }
    });
    (url, recordings)
}

/// A count, and then each word with its length.
fn frame(out: &mut Vec<u8>, words: &[Vec<u8>]) {
    out.extend((words.len() as u32).to_be_bytes());
    for word in words {
        out.extend((word.len() as u32).to_be_bytes());
        out.extend(word);
    }
}

// The timelines count on the order in which one thread runs their calls.
#[tokio::test]
#[ignore = "needs Redis and Lua 5.4: run scripts/test"]
async fn the_script_gives_the_same_replies_in_lua_5_4() {
    let server = Server::start();
    let (url, recordings) = recorder(&server);
    timelines::agree_with_memory(&url, 120).await;
    for seed in 2..5 {
        long_runs::estimates(Bed::shared(&url).await, seed).await;
    }
    long_runs::edits(Bed::shared(&url).await, 2).await;

    let mut commands = Vec::new();
    for recording in recordings.lock().unwrap().iter() {
        let (mut parser, mut rest) = (Parser::new(), &recording[..]);
        while let Ok(command) = parser.parse_value(&mut rest) {
            commands.push(Vec::<Vec<u8>>::from_redis_value(command).unwrap());
        }
    }
    let is_machines = |words: &&Vec<Vec<u8>>| words[0] == b"EVAL" && words[1].len() > 10_000;
    let script = commands.iter().find(is_machines).unwrap()[1].clone();
    let hash = redis::Script::new(str::from_utf8(&script).unwrap())
        .get_hash()
        .to_owned();

    server.call::<()>("FLUSHALL");
    let (mut input, mut connection, mut calls) = (Vec::new(), server.connect(), 0);
    frame(&mut input, &[script]);
    for words in commands
        .iter()
        .filter(|words| words.get(1).is_some_and(|it| it == hash.as_bytes()))
    {
        let reply = cmd("EVALSHA")
            .arg(&words[1..])
            .query(&mut connection)
            .unwrap();
        frame(&mut input, &[&words[3..], &[reply]].concat());
        calls += 1;
    }
    assert!(calls > 10_000, "{calls}");

    for numbers in ["floats", "integers"] {
        let mut lua = Command::new("lua5.4")
            .args(["tests/stores/redis/lua54.lua", numbers])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .expect("lua5.4 is missing: run scripts/install-tools");
        let _ = lua.stdin.take().unwrap().write_all(&input);
        let said = String::from_utf8(lua.wait_with_output().unwrap().stdout).unwrap();
        assert_eq!(
            said,
            format!("{calls} replies are the same\n"),
            "with {numbers}"
        );
    }
}
