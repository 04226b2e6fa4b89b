-- The script runs inside Redis.
std = "lua51"
read_globals = { "redis", "struct", "KEYS", "ARGV", "table.unpack" }
