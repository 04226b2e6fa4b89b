-- The steps. Each key is loaded once before its first, and written once after the last.

local meter = kinds:find('\0', 1, true) and load_meter()
local ledger = (kinds:find('\1', 1, true) or kinds:find('\2', 1, true)) and load_ledger()

for i = 1, ask_count do asks[i].machine = asks[i].is_meter and meter or ledger end

local reply_size = key_count + 1
-- For each key that must be written, the last ask that changed it.
local changed_by = {}

local function time_for(key)
  local time = time_of[key]
  return time > now and time or now
end

local function on_the_clock(wait, at)
  return wait > 0 and wait + at - now or 0
end

-- Returns the retry time, which is 0 if the request is admitted, and its delay.
local function assess(key, ask)
  if ask.cost > ask.capacity or ask.capacity == 0 then return NEVER, 0 end
  local wait_for, at = ask.machine.wait_for, time_for(key)
  local delay = on_the_clock(wait_for(key, ask, at, ask.capacity - ask.cost), at)
  local retry = delay > ask.room and delay - ask.room or 0
  if delay > 0 and ask.room > 0 then
    retry = math.max(retry, on_the_clock(wait_for(key, ask, at, MAX_USED - ask.cost), at))
  end
  if ask.algorithm == LEAKY_BUCKET then
    delay = wait_for(key, ask, at, 0)
    retry = math.max(retry, on_the_clock(delay - ask.turn, at))
  end
  return retry, retry == 0 and delay or 0
end

-- Returns how many times it charged, which is 0 or 1, and a ledger's receipt.
local function charge(key, ask, delay)
  local at = time_for(key)
  local cost = math.min(ask.cost, MAX_USED - ask.machine.used(key, ask, at))
  if cost <= 0 or ask.capacity == 0 then return 0, 0 end
  local lead = ask.algorithm == LEAKY_BUCKET and delay or math.max(delay - (at - now), 0)
  changed_by[key] = ask
  return 1, ask.machine.charge(key, ask, at, lead, cost)
end

local function report(key, ask, retry, delay, times_charged, receipt, used)
  if ask.machine == meter then return end
  local at = time_for(key)
  local reset, next_unit = 0, 0
  used = used or ledger.used(key, ask, at)
  if used > 0 then
    reset = ledger.wait_for(key, ask, at, 0) + at - now
    next_unit = ledger.wait_for(key, ask, at, (used < ask.capacity and used or ask.capacity) - 1) + at - now
  end
  reply_size = reply_size + 1
  reply[reply_size] = pack('>HI7I7I7I7I7I7', times_charged or 0, retry, delay, used > 0 and used or 0,
    reset, next_unit, receipt or 0)
end

-- Requests that will not wait are charged in one piece, however many there are.
local function check_at_once(key, ask, times)
  local machine, cost, at = ask.machine, ask.cost, time_of[key]
  if at < now then at = now end
  local wanted, admitted, receipt = (times + 0.0) * cost, times, 0
  local used = machine.used(key, ask, at)
  local room = ask.capacity - used
  if room < wanted then admitted = room > 0 and (room - room % cost) / cost or 0 end
  if admitted > 0 then
    changed_by[key], receipt = ask, machine.charge(key, ask, at, 0, admitted * cost)
  end
  if machine == ledger then
    report(key, ask, admitted < times and assess(key, ask) or 0, 0, admitted, receipt, used + admitted * cost)
  end
end

-- Checks or peeks at a set of (key, ask) pairs, all or nothing.
local function decide(set)
  local admitted, longest = set[2].op == CHECK, set[2].min_delay
  local verdicts = {}
  for i = 1, #set, 2 do
    local retry, delay = assess(set[i], set[i + 1])
    verdicts[i], verdicts[i + 1] = retry, delay
    admitted, longest = admitted and retry == 0, delay > longest and delay or longest
  end
  for i = 1, #set, 2 do
    local key, ask = set[i], set[i + 1]
    if admitted then
      report(key, ask, 0, longest, charge(key, ask, longest))
    else
      report(key, ask, verdicts[i], verdicts[i + 1])
    end
  end
end

-- Backdates, refunds or cancels.
local function correct(key, ask)
  work = work + 10
  ask.machine.add_edits()
  local machine, at, op = ask.machine, time_for(key), ask.op
  local before = machine.used(key, ask, at)
  if op == BACKDATE then
    machine.backdate(key, ask, at, math.max(math.min(ask.cost, MAX_USED - before), 0))
  elseif op == REFUND_NEWEST then
    machine.refund_newest(key, ask, at)
  else
    local has_queue = ask.is_meter or before >= ask.capacity
    machine.refund(key, ask, at, ask.algorithm == LEAKY_BUCKET or op == CANCEL and has_queue)
  end
  local after = machine.used(key, ask, at)
  if after <= 0 then machine.clear(key) end
  changed_by[key] = ask
  if ask.estimates and op ~= CANCEL then
    reply_size = reply_size + 1
    reply[reply_size] = meter.value(key)
  end
  report(key, ask, 0, 0, op == CANCEL and after < before and 1 or 0)
end

-- Keys are read this many at a time, as steps come to them, since some may turn out to be large.
local LOADED_TOGETHER = 32

-- What a key holds, or false. Of a ledger that may be long, only the first piece.
local function value_of(key)
  if byte(kinds, key) ~= 2 then return call('MGET', KEYS[key])[1] end
  local value = redis.pcall('GETRANGE', KEYS[key], '0', '255')
  if type(value) ~= 'table' then return value ~= '' and value end
  return not value.err:find('WRONGTYPE') and call('GETRANGE', KEYS[key], '0', '255')
end

local function load_around(wanted)
  local first = wanted - (wanted - 1) % LOADED_TOGETHER
  local last = first + LOADED_TOGETHER <= key_count and first + LOADED_TOGETHER - 1 or key_count
  local long = kinds:find('\2', first, true)
  local values = not (long and long <= last) and call('MGET', unpack(KEYS, first, last))
  for key = first, last do
    local machine, value = byte(kinds, key) == 0 and meter or ledger
    if values then value = values[key - first + 1] else value = value_of(key) end
    if value then
      time_of[key] = false
      value = machine.load(key, value)
      if value or not time_of[key] then reply[key + 1] = value or '\255' end
    else
      machine.clear(key)
    end
  end
end

for key = 1, key_count do reply[key + 1] = '\0' end

-- Redis answers nobody else meanwhile, so the node sends any further steps again.
local MOST_WORK = 2500

-- The first keys do not count, or a call on large ones would run just one step.
load_around((read('>H', request, position)))
work = 0

while step_count > 0 and work < MOST_WORK do
  local key, ask, times, set_size
  key, ask, times, set_size, position = read('>HHHB', request, position)
  ask, step_count = asks[ask], step_count - set_size
  if time_of[key] == nil then load_around(key) end
  if set_size == 1 and ask.at_once then
    if time_of[key] then check_at_once(key, ask, times) end
  elseif ask.op <= PEEK then
    local set, readable = { key, ask }, time_of[key]
    for i = 2, set_size do
      key, ask, position = read('>HHxxx', request, position)
      if time_of[key] == nil then load_around(key) end
      set[2 * i - 1], set[2 * i], readable = key, asks[ask], readable and time_of[key]
    end
    work = work + 10 * set_size * times
    for _ = 1, readable and times or 0 do decide(set) end
  elseif ask.op == RESET or ask.op == GUARD then
    if not time_of[key] then ask.machine.clear(key) end
    if ask.op == GUARD and ask.machine.used(key, ask, time_for(key)) <= 0 then
      step_count, position = step_count - ask.cost, position + 7 * ask.cost
    end
    report(key, ask, 0, 0)
    ask.machine.clear(key)
    changed_by[key] = ask
  elseif time_of[key] and ask.op == CHARGE then
    report(key, ask, 0, 0, charge(key, ask, 0))
  elseif time_of[key] and ask.op == RENEW then
    ask.machine.add_edits().refund(key, ask, time_for(key), false)
    report(key, ask, 0, 0, charge(key, ask, 0))
  elseif time_of[key] and ask.op == PAUSE then
    ask.machine.add_edits().pause(key, ask, time_for(key))
    changed_by[key] = ask
    report(key, ask, 0, 0)
  elseif time_of[key] then
    correct(key, ask)
  end
end

for key = 1, key_count do
  local ask = changed_by[key]
  if ask then ask.machine.save(key, ask) end
end

if step_count > 0 then reply[1] = pack('>BH', 255, step_count) .. reply[1] end
return table.concat(found) .. table.concat(reply)
