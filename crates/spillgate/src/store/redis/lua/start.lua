-- The meter and the ledger, as in algorithm/*.rs, which gives the reasons for what they do.
-- store/shared/wire/ describes the request (ARGV[1], after a zero byte) and the reply.
-- Generated timelines hold this copy to the original.
--
-- The script is this file, then plain, request, marks, meter, folds, ledger and steps. Most calls
-- end in plain.lua. `key` is an index into KEYS.
--
-- Numbers are doubles, so every value stays below 2^53. Lua 5.4 has integers too, which overflow,
-- and shows a double as "4.0". So a large product starts from a double, and a number becomes text
-- only through '%d'.

local call, pack, read, sub, format = redis.call, struct.pack, struct.unpack, string.sub, string.format
local KEYS, floor, unpack = KEYS, math.floor, table.unpack or unpack

-- The header of form 3, with both of its sizes as one number.
local LEDGER = '>BHI7I4I4I4I7I7I7'

local now, ask_count, step_count = read('>xI7HH', ARGV[1])
-- A key outlives its usage by a second or two, in case the clock steps back. A manual clock says
-- nothing about real time, so its keys get an hour more.
local margin = now > 0 and 3600 or 2
if now > 0 then
  now = now - 1
else
  local time = call('TIME')
  now = time[1] * 1e6 + time[2]
end

-- Where the server has MSETEX, and this user may run it: the keys and values to set, by their TTL.
local sets = step_count > 8 and select(2, pcall(redis.acl_check_cmd, 'MSETEX', '1', KEYS[1], '')) == true and {}
