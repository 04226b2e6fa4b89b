-- The meter and the ledger, as in algorithm/*.rs, which gives the reasons for what they do.
-- store/shared/wire.rs describes the request (ARGV[1]) and the reply. Generated timelines hold this
-- copy to the original.
--
-- Numbers here are doubles, so every value stays below 2^53. Each key is read once before the first
-- step and written once after the last. `key` is an index into KEYS.

local call, pack, read = redis.call, struct.pack, struct.unpack
local byte, sub = string.byte, string.sub

local CHECK, PEEK, CHARGE, REFUND_NEWEST, CANCEL, RESET = 1, 2, 3, 4, 6, 7
local FIXED_WINDOW, SLIDING_COUNTER, TOKEN_BUCKET, INTERVAL, LEAKY_BUCKET = 1, 3, 4, 5, 6
local EXACT, NEVER, HORIZON, MAX_USED = 2 ^ 53, 2 ^ 53 - 1, 2 ^ 52, 1e15

-- floor((a * b + c) / d) and the remainder, for b, c and d below 2^45. A quotient above 2^53 is
-- only approximate.
local function muldiv(a, b, c, d)
  local x = a * b + c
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

-- When each key was last charged; nil if its value is damaged.
local time_of = {}

---------------------------------------------------------------------------------------------------
-- The meter. A level is whole units and a fraction, in parts of the period. The stored value is the
-- same as the one in the reply.

local meter = {}
local whole_of, fraction_of, held_of, release_of = {}, {}, {}, {}

local function less(whole, fraction, by_whole, by_fraction, period)
  whole, fraction = whole - by_whole, fraction - by_fraction
  if fraction < 0 then whole, fraction = whole - 1, fraction + period end
  if whole < 0 then return 0, 0 end
  return whole, fraction
end

local function drained(ask, from, to)
  local period = ask.period
  if ask.algorithm == INTERVAL then from, to = from - from % period, to - to % period end
  return muldiv(to - from, ask.drain_rate, 0, period)
end

local function drain(ask, whole, fraction, from, to)
  if from == to or whole + fraction == 0 then return whole, fraction end
  local by_whole, by_fraction = drained(ask, from, to)
  return less(whole, fraction, by_whole, by_fraction, ask.period)
end

local function time_to_drain(ask, from, whole, fraction)
  local period = ask.period
  local wait, remainder = muldiv(whole, period, fraction, ask.drain_rate)
  if remainder > 0 then wait = wait + 1 end
  if ask.algorithm == INTERVAL then
    if wait > HORIZON then wait = HORIZON end
    wait = wait + -wait % period - from % period
  end
  return wait < HORIZON and wait or HORIZON
end

-- The level at `at`, and the units still held then.
local function level_at(key, ask, at)
  local whole, fraction, from, held = whole_of[key], fraction_of[key], time_of[key], held_of[key] or 0
  if held > 0 and release_of[key] <= at then
    whole, fraction = drain(ask, whole, fraction, from, release_of[key])
    whole, from, held = whole + held, release_of[key], 0
  end
  if from ~= at then whole, fraction = drain(ask, whole, fraction, from, at) end
  return whole, fraction, held
end

local function advance(key, ask, at)
  local whole, fraction, held = level_at(key, ask, at)
  time_of[key], whole_of[key], fraction_of[key] = at, whole, fraction
  if held == 0 and held_of[key] then held_of[key] = nil end
  return whole, fraction, held
end

function meter.clear(key)
  time_of[key], whole_of[key], fraction_of[key] = 0, 0, 0
  if held_of[key] then held_of[key] = nil end
end

function meter.load(key, value)
  local form, size = byte(value), #value
  if not (form == 1 and size == 22 or form == 2 and size == 36) then return end
  local time, whole, fraction = read('>xI7I7I7', value)
  if time >= EXACT or whole > HORIZON or fraction > 2 ^ 45 then return end
  if form == 2 then
    local held, release = read('>I7I7', value, 23)
    if held > HORIZON or release < time or release >= EXACT then return end
    held_of[key], release_of[key] = held, release
  end
  time_of[key], whole_of[key], fraction_of[key] = time, whole, fraction
end

function meter.save(key, seconds)
  local value
  if (held_of[key] or 0) > 0 then
    value = pack('>BI7I7I7I7I7', 2, time_of[key], whole_of[key], fraction_of[key], held_of[key], release_of[key])
  else
    value = pack('>BI7I7I7', 1, time_of[key], whole_of[key], fraction_of[key])
  end
  call('SET', KEYS[key], value, 'EX', seconds)
end

function meter.used(key, ask, at)
  local whole, fraction, held = level_at(key, ask, at)
  return fraction > 0 and whole + held + 1 or whole + held
end

function meter.wait_for(key, ask, at, units)
  local whole, fraction, held = level_at(key, ask, at)
  local excess = whole + held - units
  if excess < 0 or excess + fraction == 0 then return 0 end
  if held <= units then return time_to_drain(ask, at, excess, fraction) end
  local release = release_of[key]
  whole, fraction = drain(ask, whole, fraction, at, release)
  return math.min(release - at + time_to_drain(ask, release, whole + held - units, fraction), HORIZON)
end

function meter.charge(key, ask, at, lead, cost)
  local whole, fraction, held = advance(key, ask, at)
  if lead > 0 then
    local go = at + lead
    local by_whole, by_fraction = drained(ask, at, go)
    if whole < by_whole or whole == by_whole and fraction < by_fraction then
      if ask.algorithm == LEAKY_BUCKET then
        if lead > meter.wait_for(key, ask, at, 0) then
          whole, fraction = by_whole, by_fraction
          if whole >= MAX_USED - cost then whole, fraction = MAX_USED - cost, 0 end
        end
      elseif lead <= meter.wait_for(key, ask, at, math.max(ask.capacity - cost, 0)) then
        whole, fraction, held_of[key] = level_at(key, ask, go)
        whole, fraction = whole + by_whole, fraction + by_fraction
        if fraction >= ask.period then whole, fraction = whole + 1, fraction - ask.period end
      else
        held_of[key], release_of[key] = held + cost, held > 0 and math.max(release_of[key], go) or go
        return
      end
      fraction_of[key] = fraction
    end
  end
  whole_of[key] = whole + cost
end

function meter.refund_newest(key, ask, at)
  local whole, fraction, held = advance(key, ask, at)
  local from_held = math.min(ask.cost, held)
  held_of[key] = held - from_held
  whole_of[key], fraction_of[key] = less(whole, fraction, ask.cost - from_held, 0, ask.period)
end

function meter.refund(key, ask, at, only_last)
  local whole, fraction, held = advance(key, ask, at)
  if ask.receipt_time > at then
    if ask.receipt_time == release_of[key] then held_of[key] = math.max(held - ask.cost, 0) end
    return
  end
  local left, left_fraction = drain(ask, ask.receipt_whole, ask.receipt_fraction, ask.receipt_time, at)
  if not only_last or left == whole and left_fraction == fraction then
    if left >= ask.cost then left, left_fraction = ask.cost, 0 end
    whole_of[key], fraction_of[key] = less(whole, fraction, left, left_fraction, ask.period)
  end
end

---------------------------------------------------------------------------------------------------
-- The ledger. Its value is a header, which holds the newest entry, then an array of the others with
-- room to append. A long one is read and written in pieces, so a decision costs the same at any
-- length. An entry keeps only as many low bytes of its expiry and running total as it takes to tell
-- how far they are behind the newest's.
--
-- In memory, entries `first` to `last` are live, with their expiry at [i] and their running total at
-- [-i] once they have been read. Those from `changed` on are yet to be written.

local ledger = {}
local ledgers = {}

-- Form 3; bytes of an expiry and of a total; time; first, last and places in the array; the newest
-- expiry and total; the sum of all counts.
local HEADER, HEADER_SIZE = '>BBBI7I4I4I4I7I7I7', 43
local PIECE = 256
local MODULUS = { 2 ^ 8, 2 ^ 16, 2 ^ 24, 2 ^ 32, 2 ^ 40, 2 ^ 48, 2 ^ 52 }
local EXPIRY, TOTAL = 1, -1

local function width_for(value, width)
  while width < 7 and value >= MODULUS[width] do width = width + 1 end
  return width
end

local formats = {}
local function entry_format(expiry_width, total_width)
  local id = expiry_width * 8 + total_width
  formats[id] = formats[id] or '>I' .. expiry_width .. 'I' .. total_width
  return formats[id]
end

-- `size` bytes of the stored value, as a string and the position in it at which they start.
local function stored(list, offset, size)
  if offset < list.piece_offset or offset + size > list.piece_offset + #list.piece then
    list.piece_offset = offset
    list.piece = call('GETRANGE', KEYS[list.key], offset, offset + math.max(size, PIECE) - 1)
    if #list.piece < size then list.piece = list.piece .. string.rep('\0', size - #list.piece) end
  end
  return list.piece, offset - list.piece_offset + 1
end

-- Returns an entry's EXPIRY or TOTAL.
local function get(list, index, field)
  if not list[index] then
    local expiry_width, total_width = list.expiry_width, list.total_width
    local size = expiry_width + total_width
    local expiry, total = read(entry_format(expiry_width, total_width),
      stored(list, HEADER_SIZE + (index - 1) * size, size))
    list[index] = list.stored_expiry - (list.stored_expiry - expiry) % MODULUS[expiry_width]
    list[-index] = list.stored_total - (list.stored_total - total) % MODULUS[total_width]
  end
  return list[index * field]
end

-- The first entry whose field is at least `least`, or the index after the last.
local function find(list, field, least)
  local low, last = list.first, list.last
  if low > last or list[last * field] < least then return last + 1 end
  local high, stride = low, 1
  while get(list, high, field) < least do
    low, high, stride = high + 1, math.min(high + stride, last), stride * 2
  end
  while low < high do
    local middle = math.floor((low + high) / 2)
    if get(list, middle, field) >= least then high = middle else low = middle + 1 end
  end
  return low
end

local function total_before(list, index)
  return index > list.first and get(list, index - 1, TOTAL) or list.dropped
end

-- Adds to the totals from `index` on, and moves those entries by `shift` places.
local function edit_from(list, index, amount, shift)
  local from, to, direction = index, list.last, 1
  for i = from, to do get(list, i, TOTAL) end
  if shift > 0 then from, to, direction = to, from, -1 end
  for i = from, to, direction do list[i + shift], list[-i - shift] = list[i], list[-i] + amount end
  list.last = list.last + shift
  list.changed = math.min(list.changed, index, index + shift, list.last)
  if list.last >= list.first then get(list, list.last, TOTAL) end
end

local function take(list, index, cost)
  local count = get(list, index, TOTAL) - total_before(list, index)
  if count > cost then
    edit_from(list, index, -cost, 0)
    return cost
  end
  edit_from(list, index + 1, -count, -1)
  return math.max(count, 0)
end

local function share_entry(ask, earlier, later)
  if ask.algorithm ~= SLIDING_COUNTER then return earlier == later end
  local _, into_slot = muldiv(later % ask.period, ask.slots, 0, ask.period)
  return (later - earlier) * ask.slots <= into_slot
end

local function new_list(key, value, expiry_width, total_width, first, last, places, expiry, total, count)
  return {
    key = key, piece = value, piece_offset = 0, expiry_width = expiry_width, total_width = total_width,
    first = first, last = last, changed = last, places = places,
    stored_expiry = expiry, stored_total = total, dropped = total - count,
    [last] = expiry, [-last] = total,
  }
end

function ledger.clear(key)
  time_of[key], ledgers[key] = 0, false
end

function ledger.load(key, value)
  if #value < HEADER_SIZE then return end
  local form, expiry_width, total_width, time, first, last, places, expiry, total, count = read(HEADER, value)
  if form == 3 and MODULUS[expiry_width] and MODULUS[total_width] and first >= 1 and first <= last
    and last <= places + 1 and time < EXACT and expiry < EXACT and total < HORIZON and count < HORIZON
    and #value >= math.min(HEADER_SIZE + places * (expiry_width + total_width), PIECE)
  then
    time_of[key] = time
    ledgers[key] = new_list(key, value, expiry_width, total_width, first, last, places, expiry, total, count)
  end
end

function ledger.save(key, seconds)
  local list = ledgers[key]
  local first, last, places = list.first, list.last, list.places
  local expiry, total = list[last], list[-last]
  local expiry_width = width_for(expiry - get(list, first, EXPIRY), list.expiry_width)
  local total_width = width_for(total - list.dropped, list.total_width)
  local size = expiry_width + total_width
  local widened = size > list.expiry_width + list.total_width
  local changed = widened and first or math.max(math.min(list.changed, last), first)

  local entries = ''
  if changed < last then
    local format, each = entry_format(expiry_width, total_width), {}
    for i = changed, last - 1 do
      each[#each + 1] = pack(format, get(list, i, EXPIRY) % MODULUS[expiry_width], list[-i] % MODULUS[total_width])
    end
    entries = table.concat(each)
  end

  local in_place = not widened and last <= places + 1 and HEADER_SIZE + places * size > PIECE
  if in_place then
    if entries ~= '' then call('SETRANGE', KEYS[key], HEADER_SIZE + (changed - 1) * size, entries) end
  else
    if changed > first then
      local length = (changed - first) * size
      local piece, position = stored(list, HEADER_SIZE + (first - 1) * size, length)
      entries = sub(piece, position, position + length - 1) .. entries
    end
    first, last, places = 1, last - first + 1, last - first
    if HEADER_SIZE + #entries > PIECE then
      places = places + math.floor(places / 4)
      entries = entries .. string.rep('\0', places * size - #entries)
    end
  end
  local header = pack(HEADER, 3, expiry_width, total_width, time_of[key], first, last, places,
    expiry, total % HORIZON, total - list.dropped)
  if in_place then
    call('SETRANGE', KEYS[key], '0', header)
    call('EXPIRE', KEYS[key], seconds)
  else
    call('SET', KEYS[key], header .. entries, 'EX', seconds)
  end
end

function ledger.used(key, _, at)
  local list = ledgers[key]
  if not list or list.first > list.last or list[list.last] <= at then return 0 end
  return list[-list.last] - total_before(list, find(list, EXPIRY, at + 1))
end

function ledger.wait_for(key, _, at, units)
  local list = ledgers[key]
  if not list or list.first > list.last then return 0 end
  local index = list.last
  if units > 0 then
    local least = list[-index] - units
    if list.dropped >= least then return 0 end
    index = find(list, TOTAL, least)
  end
  return list[index] > at and list[index] - at or 0
end

function ledger.charge(key, ask, at, lead, cost)
  local list, expiry = ledgers[key], at + lead + ask.period
  if ask.algorithm == FIXED_WINDOW then expiry = expiry - expiry % ask.period end
  time_of[key] = at
  if not list or list[list.last] <= at then
    ledgers[key] = new_list(key, '', width_for(ask.period, 1), width_for(ask.capacity, 1), 1, 1, 0, expiry, cost, cost)
    return expiry
  end
  local live = find(list, EXPIRY, at + 1)
  list.dropped, list.first = total_before(list, live), live

  local last = list.last
  if expiry >= list[last] then
    local index = share_entry(ask, list[last], expiry) and last or last + 1
    list.last, list[index], list[-index] = index, expiry, list[-last] + cost
    return expiry
  end
  local index = find(list, EXPIRY, expiry)
  if share_entry(ask, expiry, list[index]) then
    edit_from(list, index, cost, 0)
  elseif index > live and share_entry(ask, get(list, index - 1, EXPIRY), expiry) then
    edit_from(list, index - 1, cost, 0)
    list[index - 1] = expiry
  else
    local total = total_before(list, index) + cost
    edit_from(list, index, cost, 1)
    list[index], list[-index] = expiry, total
  end
  return expiry
end

function ledger.refund_newest(key, ask, at)
  local list, cost = ledgers[key], ask.cost
  while list and cost > 0 and list.first <= list.last and list[list.last] > at do
    cost = cost - take(list, list.last, cost)
  end
end

function ledger.refund(key, ask, at, only_last)
  local list = ledgers[key]
  if not list then return end
  local index = find(list, EXPIRY, ask.receipt_time)
  if index > list.last or list[index] <= at or not share_entry(ask, ask.receipt_time, list[index]) then return end
  if only_last then
    if index < list.last then return end
    local is_alone = list[-index] - total_before(list, index) <= ask.cost
    local full_until = at + ledger.wait_for(key, ask, at, ask.capacity + ask.cost - 1)
    if not is_alone and full_until + ask.period < list[index] then return end
  end
  take(list, index, ask.cost)
end

---------------------------------------------------------------------------------------------------
-- The steps.

local request = ARGV[1]
local now, ask_count, step_count, position = read('>I7HH', request)
local is_manual_clock = now > 0
if is_manual_clock then
  now = now - 1
else
  local time = call('TIME')
  now = time[1] * 1e6 + time[2]
end

local reply, reply_size = { pack('>I7', now) }, 1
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

local function report(key, ask, retry, delay, times_charged, receipt)
  if ask.machine == meter then return end
  local at = time_for(key)
  local used, reset, next_unit = ledger.used(key, ask, at), 0, 0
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
  local room = ask.capacity - machine.used(key, ask, at)
  local admitted, receipt = times, 0
  if room < times * cost then admitted = room > 0 and (room - room % cost) / cost or 0 end
  if admitted > 0 then
    changed_by[key], receipt = ask, machine.charge(key, ask, at, 0, admitted * cost)
  end
  if machine == ledger then report(key, ask, admitted < times and assess(key, ask) or 0, 0, admitted, receipt) end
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

local function give_back(key, ask)
  local machine, at, is_leaky = ask.machine, time_for(key), ask.algorithm == LEAKY_BUCKET
  if ask.op == REFUND_NEWEST then
    machine.refund_newest(key, ask, at)
  else
    machine.refund(key, ask, at, is_leaky or ask.op == CANCEL and machine.used(key, ask, at) >= ask.capacity)
  end
  if machine.used(key, ask, at) <= 0 then machine.clear(key) end
  changed_by[key] = ask
end

-- Read every key.
local key_count, kinds_at = #KEYS, position - 1
local kinds = sub(request, position, kinds_at + key_count)
local values = {}
if kinds:find('[^\2]') then
  local names = KEYS
  if kinds:find('\2', 1, true) then
    names = {}
    for key = 1, key_count do
      if byte(kinds, key) ~= 2 then names[#names + 1] = KEYS[key] end
    end
  end
  values = call('MGET', unpack(names))
end
local next_value = 1
for key = 1, key_count do
  local kind = byte(kinds, key)
  local value
  if kind == 2 then
    value = redis.pcall('GETRANGE', KEYS[key], '0', '255')
    if type(value) == 'table' then
      if not value.err:find('WRONGTYPE') then return value end
      value = false
    elseif value == '' then
      value = false
    end
  else
    value, next_value = values[next_value], next_value + 1
  end
  local machine = kind == 0 and meter or ledger
  if value then machine.load(key, value) else machine.clear(key) end
  reply[key + 1] = not time_of[key] and '\255' or kind == 0 and value or '\0'
end
position, reply_size = position + key_count, key_count + 1

local asks = {}
for i = 1, ask_count do
  local op, algorithm, slots, count, period, capacity, cost, room, turn, min_delay, time, whole, fraction
  op, algorithm, slots, count, period, capacity, cost, room, turn, min_delay, time, whole, fraction, position =
    read('>BBHI7I7I7I7I7I7I7I7I7I7', request, position)
  asks[i] = {
    op = op, algorithm = algorithm, machine = algorithm >= TOKEN_BUCKET and meter or ledger,
    slots = slots, drain_rate = count > 0 and count or 1, period = period, capacity = capacity,
    cost = cost, room = room, turn = turn, min_delay = min_delay,
    receipt_time = time, receipt_whole = whole, receipt_fraction = fraction,
    -- A leaky bucket qualifies if even the last place in it is near enough.
    at_once = op == CHECK and room == 0 and min_delay == 0 and cost > 0
      and (algorithm ~= LEAKY_BUCKET or (capacity - cost) * period / count * 1.000001 <= turn),
  }
end

while step_count > 0 do
  local key, ask, times, set_size
  key, ask, times, set_size, position = read('>HHHB', request, position)
  ask, step_count = asks[ask], step_count - set_size
  if set_size == 1 and ask.at_once then
    if time_of[key] then check_at_once(key, ask, times) end
  elseif ask.op <= PEEK then
    local set, readable = { key, ask }, time_of[key]
    for i = 2, set_size do
      key, ask, position = read('>HHxxx', request, position)
      set[2 * i - 1], set[2 * i], readable = key, asks[ask], readable and time_of[key]
    end
    for _ = 1, readable and times or 0 do decide(set) end
  elseif ask.op == RESET then
    if not time_of[key] then ask.machine.clear(key) end
    report(key, ask, 0, 0)
    ask.machine.clear(key)
    changed_by[key] = ask
  elseif time_of[key] and ask.op == CHARGE then
    report(key, ask, 0, 0, charge(key, ask, 0))
  elseif time_of[key] then
    give_back(key, ask)
    report(key, ask, 0, 0)
  end
end

-- Write what changed. A key outlives its usage by a second or two, in case the clock steps back. A
-- manual clock says nothing about real time, so its keys get an hour more.
local margin = is_manual_clock and 3600 or 2
local seconds_text = {}
for key = 1, key_count do
  local ask = changed_by[key]
  if ask then
    local at = time_of[key]
    if at < now then at = now end
    local wait = ask.machine.wait_for(key, ask, at, 0)
    if wait == 0 then
      call('DEL', KEYS[key])
    else
      wait = wait + at - now
      local seconds = (wait - wait % 1e6) / 1e6 + margin
      seconds_text[seconds] = seconds_text[seconds] or string.format('%d', seconds)
      ask.machine.save(key, seconds_text[seconds])
    end
  end
end

return table.concat(reply)
