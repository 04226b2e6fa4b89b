//! A module for Redis and Valkey, which takes the place of Spillgate's script.
//!
//! Its one command, `SPILLGATE.RUN`, has the arguments, the reply and the stored values of the
//! script's `EVALSHA`. The library decides; this crate only reads, writes and replicates the keys.

use std::ffi::{CString, c_int};
use std::panic::catch_unwind;
use std::time::{Duration, SystemTime};

use foldhash::{HashSet, HashSetExt};
use redis_module::key::RedisKeyWritable;
use redis_module::{
    CallOptionsBuilder, CallReply, CallResult, Context, RedisError, RedisResult, RedisString,
    RedisValue, raw, redis_command,
};
use spillgate::store::module::{self, Decided, Outcome, SCRIPT};

/// The entry point. The crate's `redis_module!` would make one that needs Redis 7.2.
///
/// # Safety
/// Only the server may call it, as it loads the module.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn RedisModule_OnLoad(
    context: *mut raw::RedisModuleCtx,
    _arguments: *mut *mut raw::RedisModuleString,
    _count: c_int,
) -> c_int {
    let (version, api) = (
        SCRIPT.version() as c_int,
        raw::REDISMODULE_APIVER_1 as c_int,
    );
    // SAFETY: the context is the server's, and it copies the name.
    let status =
        unsafe { raw::Export_RedisModule_Init(context, c"spillgate".as_ptr(), version, api) };
    if status == raw::Status::Ok as c_int {
        redis_command!(
            context,
            "spillgate.run",
            run,
            "write deny-oom deny-script",
            3,
            -3,
            1,
            ""
        );
    }
    status
}

const BAD_REQUEST: RedisError = RedisError::Str("ERR the request cannot be read");

fn run(context: &Context, arguments: Vec<RedisString>) -> RedisResult {
    let [_, hash, _, names @ .., request, _] = &arguments[..] else {
        return Err(RedisError::WrongArity);
    };
    if hash.as_slice() != SCRIPT.hash.as_bytes() {
        return Err(RedisError::Str("NOSCRIPT the module is of another version"));
    }
    // A key that is open twice could be freed by one handle while the other still uses it.
    let mut distinct = HashSet::with_capacity(names.len());
    if !names.iter().all(|name| distinct.insert(name.as_slice()))
        || arguments[2].parse_integer().ok() != Some(names.len() as i64)
    {
        return Err(BAD_REQUEST);
    }
    let clock = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    let keys = Vec::from_iter(names.iter().map(|name| context.open_key_writable(name)));
    match decide(request.as_slice(), &keys, clock)? {
        Outcome::BadRequest => Err(BAD_REQUEST),
        Outcome::ForScript => {
            drop(keys);
            run_script(context, &arguments[1..])
        }
        Outcome::Decided(decided) => {
            write(context, names, &keys, &decided, clock)?;
            Ok(RedisValue::StringBuffer(decided.reply))
        }
    }
}

fn decide(request: &[u8], keys: &[RedisKeyWritable], clock: Duration) -> RedisResult<Outcome> {
    // A key of another type counts as empty, and is replaced.
    let strings = Vec::from_iter(keys.iter().map(|key| key.as_string_dma().ok()));
    let values = Vec::from_iter(strings.iter().map(|it| it.as_deref().unwrap_or_default()));
    // A panic would otherwise end the server. Nothing has been written yet.
    catch_unwind(|| module::decide(request, &values, clock.as_micros() as u64))
        .map_err(|_| RedisError::Str("ERR the module has failed to decide"))
}

/// Replicas and the append-only file get `SET` and `DEL`, and so need no module.
fn write(
    context: &Context,
    names: &[RedisString],
    keys: &[RedisKeyWritable],
    decided: &Decided,
    clock: Duration,
) -> RedisResult<()> {
    let string = |bytes: &[u8]| RedisString::create_from_slice(context.ctx, bytes);
    let (keep_ttl, expire_at) = (string(b"KEEPTTL"), string(b"PXAT"));
    for (index, value, seconds) in decided.changes() {
        let (name, key) = (&names[index], &keys[index]);
        let mut stored = key.as_string_dma();
        if value.is_empty() || stored.is_err() {
            if !key.is_empty() {
                key.delete()?;
                context.replicate("DEL", &[name]);
            }
            if value.is_empty() {
                continue;
            }
            stored = key.as_string_dma();
        }
        stored?.write(value)?;
        if let Some(ttl) = seconds.map(Duration::from_secs) {
            key.set_expire(ttl)?;
            let end = (clock + ttl).as_millis() as u64;
            let end = string(itoa::Buffer::new().format(end).as_bytes());
            context.replicate("SET", &[name, &string(value), &expire_at, &end]);
        } else {
            context.replicate("SET", &[name, &string(value), &keep_ttl]);
        }
    }
    Ok(())
}

/// `arguments` are those of `EVALSHA`.
fn run_script(context: &Context, arguments: &[RedisString]) -> RedisResult {
    let options = CallOptionsBuilder::new()
        .replicate()
        .errors_as_replies()
        .build();
    let call = |command, script: &RedisString| {
        let arguments = Vec::from_iter([script].into_iter().chain(&arguments[1..]));
        match context.call_ext::<_, CallResult>(command, &options, &arguments[..]) {
            Ok(CallReply::String(reply)) => Ok(reply.as_bytes().to_vec()),
            Ok(_) => Err("ERR the script's reply is not a string".into()),
            Err(error) => Err(String::from_utf8_lossy(error.as_bytes()).into_owned()),
        }
    };
    let reply = match call("EVALSHA", &arguments[0]) {
        Err(error) if error.starts_with("NOSCRIPT") => {
            call("EVAL", &context.create_string(SCRIPT.source))
        }
        reply => reply,
    };
    (reply.map(RedisValue::StringBuffer)).map_err(RedisError::String)
}
