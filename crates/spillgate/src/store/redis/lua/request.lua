-- Reads the request, for the steps that plain.lua has left.
--
-- Redis makes every function anew for each call, which is much of what a step costs. So each of the
-- next four files is one function, which makes the others in it only if the call needs them.

local byte = string.byte

local function digits(number)
  return format('%d', number)
end

-- About how many microseconds the steps have taken, or will when their keys are written. Plain
-- checks add none, since the node limits their number.
local work = 0

-- When each key was last charged; nil until it is loaded, and false if its value is damaged.
local time_of = {}

local CHECK, PEEK, CHARGE, REFUND_NEWEST, CANCEL, RESET, RENEW, PAUSE, BACKDATE = 1, 2, 3, 4, 6, 7, 8, 9, 10
local CALENDAR, FIXED_WINDOW, SLIDING_COUNTER, TOKEN_BUCKET, INTERVAL, LEAKY_BUCKET = 0, 1, 3, 4, 5, 6
local GUARD, ESTIMATE = 11, 128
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
    x = remainder * 128 + floor(a / 2 ^ shift) % 128 * b
    remainder = x % d
    quotient = quotient * 128 + (x - remainder) / d
  end
  x = remainder + c
  remainder = x % d
  return quotient + (x - remainder) / d, remainder
end

local request = ARGV[1]
position = 13

local function ttl(wait)
  return digits((wait - wait % 1e6) / 1e6 + margin)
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

step_count, position = step_count - done, position + 7 * done

-- The time, then each key's part, then the reports.
local reply = { pack('>I7', now) }
