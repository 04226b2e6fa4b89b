-- The meter and the ledger, as in algorithm/*.rs, which gives the reasons for what they do.
-- store/shared/wire.rs describes the request (ARGV[1]) and the reply. Generated timelines hold this
-- copy to the original.
--
-- The script is this file, then marks, meter, folds, ledger and steps. This one reads the request.
-- `key` is an index into KEYS.
--
-- Redis makes every function anew for each call, which is much of what a check costs. So each of the
-- next four files is one function, which makes the others in it only if the call needs them.
--
-- Numbers are doubles, so every value stays below 2^53. Lua 5.4 has integers too, which overflow,
-- and shows a double as "4.0". So a large product starts from a double, and a number becomes text
-- only through `digits`.

local call, pack, read = redis.call, struct.pack, struct.unpack
local byte, sub = string.byte, string.sub
local KEYS = KEYS

local function digits(number)
  return string.format('%d', number)
end

-- About how many microseconds the steps have taken, or will when their keys are written. Plain
-- checks add none, since the node limits their number.
local work = 0

-- When each key was last charged; nil until it is loaded, and false if its value is damaged.
local time_of = {}

local CHECK, PEEK, CHARGE, REFUND_NEWEST, CANCEL, RESET, RENEW, PAUSE, BACKDATE = 1, 2, 3, 4, 6, 7, 8, 9, 10
local CALENDAR, FIXED_WINDOW, SLIDING_COUNTER, TOKEN_BUCKET, INTERVAL, LEAKY_BUCKET = 0, 1, 3, 4, 5, 6
local ESTIMATE = 128
local EXACT, NEVER, HORIZON, MAX_USED = 2 ^ 53, 2 ^ 53 - 1, 2 ^ 52, 1e15

-- floor((a * b + c) / d) and the remainder, for b, c and d below 2^45. A quotient above 2^53 is
-- only approximate.
local function muldiv(a, b, c, d)
  local x = (a + 0.0) * b + c
  if x < EXACT then
    local remainder = x % d
    return (x - remainder) / d, remainder
  end
  local quotient, remainder = 0, 0
  for shift = 49, 0, -7 do
    x = remainder * 128 + math.floor(a / 2 ^ shift) % 128 * b
    remainder = x % d
    quotient = quotient * 128 + (x - remainder) / d
  end
  x = remainder + c
  remainder = x % d
  return quotient + (x - remainder) / d, remainder
end

local request = ARGV[1]
local now, ask_count, step_count, position = read('>I7HH', request)
-- A key outlives its usage by a second or two, in case the clock steps back. A manual clock says
-- nothing about real time, so its keys get an hour more.
local margin = now > 0 and 3600 or 2
if now > 0 then
  now = now - 1
else
  local time = call('TIME')
  now = time[1] * 1e6 + time[2]
end

local ttl_texts = {}
local function ttl(wait)
  local seconds = (wait - wait % 1e6) / 1e6 + margin
  local text = ttl_texts[seconds] or digits(seconds)
  ttl_texts[seconds] = text
  return text
end

local key_count = #KEYS
local kinds = sub(request, position, position + key_count - 1)
position = position + key_count

local asks = {}
for i = 1, ask_count do
  local op, algorithm, slots, count, period, capacity, cost, room, turn, min_delay, time, whole, fraction
  op, algorithm, slots, count, period, capacity, cost, room, turn, min_delay, time, whole, fraction, position =
    read('>BBHI7I7I7I7I7I7I7I7I7I7', request, position)
  asks[i] = {
    op = op, algorithm = algorithm, is_meter = algorithm >= TOKEN_BUCKET,
    slots = slots, drain_rate = count > 0 and count or 1, period = period, capacity = capacity,
    cost = cost, room = room, turn = turn, min_delay = min_delay,
    receipt_time = time, receipt_whole = whole, receipt_fraction = fraction,
    -- A leaky bucket qualifies if even the last place in it is near enough.
    at_once = op == CHECK and room == 0 and min_delay == 0 and cost > 0
      and (algorithm ~= LEAKY_BUCKET or (capacity - cost) * 1.000001 * period / count <= turn),
  }
  if op > ESTIMATE then asks[i].op, asks[i].estimates = op - ESTIMATE, slots end
  if algorithm == CALENDAR then
    local edges, edge_count = {}
    edge_count, position = read('>H', request, position)
    for edge = 1, edge_count do edges[edge], position = read('>I7', request, position) end
    asks[i].edges = edges
  end
end

-- The time, then each key's part, then the reports.
local reply = { pack('>I7', now) }
