-- Runs each command that the machines need, so that a read-only replica, a full server or a missing
-- permission is found without a decision. It leaves nothing behind. The reply is that of no steps.

local key = KEYS[1]
redis.call('SET', key, 'x', 'EX', '1')
redis.call('MGET', key)
redis.call('GETRANGE', key, '0', '0')
redis.call('SETRANGE', key, '0', 'x')
redis.call('EXPIRE', key, '1')
redis.call('DEL', key)
local time = redis.call('TIME')
return struct.pack('>I7', time[1] * 1e6 + time[2])
