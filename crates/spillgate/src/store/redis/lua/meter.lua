-- The meter. A level is whole units and a fraction, in parts of the period. The stored value is the
-- same as the one in the reply.

-- When each key, of either kind, was last charged; nil if its value is damaged.
local time_of = {}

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
