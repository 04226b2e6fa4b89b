-- The meter. A level is whole units and a fraction, in parts of the period. The stored value is the
-- same as the one in the reply, unless the key has marks.

local function load_meter()
  local meter = {}
  local whole_of, fraction_of = {}, {}
  -- For the few keys that hold units: { units, release, later, later_release }.
  local held_of = {}
  -- For those with open estimates. Until `meter.add_edits` is called, there are none.
  local marks_of, marks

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

  -- The level at `at`, and what is still held then.
  local function level_at(key, ask, at)
    local whole, fraction, from, held = whole_of[key], fraction_of[key], time_of[key], held_of[key]
    while held and held.release <= at do
      whole, fraction = drain(ask, whole, fraction, from, held.release)
      whole, from = whole + held.units - held.later, held.release
      held = held.later > 0 and { units = held.later, release = held.later_release, later = 0 } or nil
    end
    if from ~= at then whole, fraction = drain(ask, whole, fraction, from, at) end
    return whole, fraction, held
  end

  local function advance(key, ask, at)
    if marks and marks_of[key] then marks.follow(key, ask, at) end
    local whole, fraction, held = level_at(key, ask, at)
    time_of[key], whole_of[key], fraction_of[key] = at, whole, fraction
    if held_of[key] then held_of[key] = held end
    return whole, fraction, held
  end

  function meter.clear(key)
    time_of[key], whole_of[key], fraction_of[key] = 0, 0, 0
    if held_of[key] then held_of[key] = nil end
    if marks_of then marks_of[key] = nil end
  end

  -- Returns the meter for the reply.
  function meter.load(key, value)
    local form, size = byte(value), #value
    if form == 7 then
      value = meter.add_edits().load_marked(key, value)
      form, size = byte(value), #value
    end
    if not (form == 1 and size == 22 or form == 2 and size == 36 or form == 6 and size == 50) then return end
    local time, whole, fraction = read('>xI7I7I7', value)
    if time >= EXACT or whole > HORIZON or fraction > 2 ^ 45 then return end
    if form > 1 then
      local units, release = read('>I7I7', value, 23)
      local later, later_release = 0, release
      if form == 6 then later, later_release = read('>I7I7', value, 37) end
      if units > HORIZON or later > units or release < time or later_release < release or later_release >= EXACT then
        return
      end
      held_of[key] = { units = units, release = release, later = later, later_release = later_release }
    end
    time_of[key], whole_of[key], fraction_of[key] = time, whole, fraction
    return value
  end

  function meter.used(key, ask, at)
    local whole, fraction, held = level_at(key, ask, at)
    if held then whole = whole + held.units end
    return fraction > 0 and whole + 1 or whole
  end

  function meter.wait_for(key, ask, at, units)
    local from, whole, fraction, held = at, level_at(key, ask, at)
    while held and held.units > units do
      from = held.release
      whole, fraction, held = level_at(key, ask, from)
    end
    local excess = whole + (held and held.units or 0) - units
    if excess < 0 or excess + fraction == 0 then return 0 end
    local wait = from - at + time_to_drain(ask, from, excess, fraction)
    return wait < HORIZON and wait or HORIZON
  end

  function meter.charge(key, ask, at, lead, cost)
    advance(key, ask, at)
    if lead > 0 and meter.add_edits().book(key, ask, at, lead, cost) then
      at = at + lead
    else
      whole_of[key] = whole_of[key] + cost
    end
    if ask.estimates then meter.add_edits() end
    if marks and (ask.estimates or marks_of[key]) then marks.note_charge(key, ask, at) end
  end

  function meter.value(key)
    local held = held_of[key]
    local form = not held and 1 or held.later == 0 and 2 or 6
    local value = pack('>BI7I7I7', form, time_of[key], whole_of[key], fraction_of[key])
    if form > 1 then value = value .. pack('>I7I7', held.units, held.release) end
    if form == 6 then value = value .. pack('>I7I7', held.later, held.later_release) end
    return value
  end

  function meter.save(key, ask)
    local time = time_of[key]
    local wait = meter.wait_for(key, ask, time, 0)
    if wait == 0 then return call('DEL', KEYS[key]) end
    local value, own = meter.value(key), marks_of and marks_of[key]
    if own and own.text ~= '' then value = pack('>BI7I7B', 7, own.whole, own.fraction, #value) .. value .. own.text end
    call('SET', KEYS[key], value, 'EX', ttl(time + wait - now))
  end

  -- Adds what a plain check never needs.
  function meter.add_edits()
    if marks then return meter end

    local function plus(whole, fraction, by_whole, by_fraction, period)
      whole, fraction = whole + by_whole, fraction + by_fraction
      if fraction >= period then return whole + 1, fraction - period end
      return whole, fraction
    end

    local function hold(key, units, go)
      local held = held_of[key] or { units = 0, release = go, later = 0 }
      if go > held.release then
        held.later_release = held.later > 0 and math.max(held.later_release, go) or go
        held.later = held.later + units
      end
      held_of[key], held.units = held, held.units + units
    end

    -- Takes `units` from what is held, and up to `later` of them from the second release.
    local function unhold(key, units, later)
      local held = held_of[key]
      held.units, held.later = held.units - units, math.max(held.later - later, 0)
      if held.units == 0 then held_of[key] = nil end
    end

    -- Prepares the level for a turn `lead` ahead. Returns true if it has held the units instead.
    function meter.book(key, ask, at, lead, cost)
      local go, whole, fraction = at + lead, whole_of[key], fraction_of[key]
      local by_whole, by_fraction = drained(ask, at, go)
      if whole > by_whole or whole == by_whole and fraction >= by_fraction then return false end
      if ask.algorithm == LEAKY_BUCKET then
        if lead > meter.wait_for(key, ask, at, 0) then
          whole, fraction = by_whole, by_fraction
          if whole >= MAX_USED - cost then whole, fraction = MAX_USED - cost, 0 end
        end
      elseif lead <= meter.wait_for(key, ask, at, math.max(ask.capacity - cost, 0)) then
        whole, fraction, held_of[key] = level_at(key, ask, go)
        whole, fraction = plus(whole, fraction, by_whole, by_fraction, ask.period)
      else
        hold(key, cost, go)
        return true
      end
      whole_of[key], fraction_of[key] = whole, fraction
      return false
    end

    function meter.backdate(key, ask, at, cost)
      local whole, fraction = advance(key, ask, at)
      local from = math.min(ask.receipt_time, at)
      local left, left_fraction = drain(ask, ask.receipt_whole, ask.receipt_fraction, from, at)
      if left >= cost then left, left_fraction = cost, 0 end
      whole_of[key], fraction_of[key] = plus(whole, fraction, left, left_fraction, ask.period)
    end

    function meter.pause(key, ask, at)
      local whole, fraction = advance(key, ask, at)
      local least, least_fraction = drained(ask, at, at + ask.min_delay)
      if least >= MAX_USED / 2 then least, least_fraction = MAX_USED / 2, 0 end
      if ask.algorithm ~= LEAKY_BUCKET then least = least + ask.capacity - 1 end
      if whole < least or whole == least and fraction < least_fraction then
        whole_of[key], fraction_of[key] = least, least_fraction
      end
    end

    function meter.refund_newest(key, ask, at)
      local whole, fraction, held = advance(key, ask, at)
      local from_held = held and math.min(ask.cost, held.units) or 0
      if held then unhold(key, from_held, from_held) end
      whole_of[key], fraction_of[key] = less(whole, fraction, ask.cost - from_held, 0, ask.period)
      if marks_of[key] then marks.lower(key, ask) end
    end

    function meter.refund(key, ask, at, only_last)
      if not only_last and not held_of[key] and ask.receipt_time <= time_of[key] then at = time_of[key] end
      local whole, fraction, held = advance(key, ask, at)
      if ask.receipt_time > at then
        if held and held.later > 0 and ask.receipt_time == held.later_release then
          unhold(key, math.min(ask.cost, held.later), ask.cost)
        elseif held and ask.receipt_time == held.release then
          unhold(key, math.min(ask.cost, held.units - held.later), 0)
        end
      else
        local left, left_fraction = drain(ask, ask.receipt_whole, ask.receipt_fraction, ask.receipt_time, at)
        if not only_last or left == whole and left_fraction == fraction then
          if left >= ask.cost then left, left_fraction = ask.cost, 0 end
          whole_of[key], fraction_of[key] = less(whole, fraction, left, left_fraction, ask.period)
        end
        if marks_of[key] then
          left, left_fraction = less(whole, fraction, whole_of[key], fraction_of[key], ask.period)
          left, left_fraction = marks.give_back(key, ask, left, left_fraction)
          whole_of[key], fraction_of[key] = less(whole, fraction, left, left_fraction, ask.period)
        end
      end
      if marks_of[key] then marks.close(key, ask) end
    end

    marks_of = {}
    marks = load_marks(marks_of, whole_of, fraction_of, held_of, plus, less, drain, level_at)
    meter.load_marked = marks.load
    return meter
  end

  return meter
end
