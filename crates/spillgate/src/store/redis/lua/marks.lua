-- The marks of a token bucket's open estimates. A key's are { text, whole, fraction }: the stored
-- list, which is searched and spliced as it is, and the highest mark.

-- The arguments are from meter.lua.
local function load_marks(marks_of, whole_of, fraction_of, held_of, plus, less, drain, level_at)
  local marks = {}
  -- Time, layer in whole units and a fraction, open estimates.
  local MARK, MARK_SIZE, MOST, MOST_OPEN = '>I7I7I7I4', 25, 1024, 2 ^ 32 - 1

  local function mark_at(own, index)
    return read(MARK, own.text, (index - 1) * MARK_SIZE + 1)
  end

  local function mark(time, whole, fraction, open)
    return pack(MARK, time, whole, fraction, math.min(open, MOST_OPEN))
  end

  -- Puts `text` in place of the marks from `first` to `last`.
  local function splice(own, first, last, text)
    work = work + 2 + #own.text / 600
    own.text = sub(own.text, 1, (first - 1) * MARK_SIZE) .. text .. sub(own.text, last * MARK_SIZE + 1)
  end

  local function count_until(own, time)
    local low, high = 0, #own.text / MARK_SIZE
    local middle = high
    while low < high do
      if mark_at(own, middle) <= time then low = middle else high = middle - 1 end
      middle = math.ceil((low + high) / 2)
    end
    return low
  end

  -- Takes up to an amount from the first `count` layers, the highest first. Returns what it lacked.
  local function take(own, count, whole, fraction, period)
    if count == 0 or whole + fraction == 0 then return whole, fraction end
    local kept, left, left_fraction, open, text = count, whole, fraction, 0, ''
    while kept > 0 and text == '' do
      local time, layer, layer_fraction, its_open = mark_at(own, kept)
      local rest, rest_fraction = less(layer, layer_fraction, left, left_fraction, period)
      left, left_fraction = less(left, left_fraction, layer, layer_fraction, period)
      kept, open, work = kept - 1, open + its_open, work + 1
      if rest + rest_fraction > 0 then text = mark(time, rest, rest_fraction, open) end
    end
    splice(own, kept + 1, count, text)
    whole, fraction = less(whole, fraction, left, left_fraction, period)
    own.whole, own.fraction = less(own.whole, own.fraction, whole, fraction, period)
    return left, left_fraction
  end

  local function remove(own, index, at, period)
    local time, whole, fraction = mark_at(own, index)
    if index < count_until(own, at) then
      local next_time, layer, layer_fraction, open = mark_at(own, index + 1)
      whole, fraction = plus(whole, fraction, layer, layer_fraction, period)
      return splice(own, index, index + 1, mark(next_time, whole, fraction, open))
    end
    if time <= at then own.whole, own.fraction = less(own.whole, own.fraction, whole, fraction, period) end
    splice(own, index, index, '')
  end

  -- Changes the number of a mark's estimates, and returns it.
  local function add_open(own, index, more)
    local time, whole, fraction, open = mark_at(own, index)
    if open + more > 0 then splice(own, index, index, mark(time, whole, fraction, open + more)) end
    return open + more
  end

  local function lower(own, whole, fraction, at, period)
    whole, fraction = less(own.whole, own.fraction, whole, fraction, period)
    if whole + fraction > 0 then take(own, count_until(own, at), whole, fraction, period) end
  end

  -- Returns the value of the meter alone, which is empty if this one is damaged.
  function marks.load(key, value)
    if #value <= 16 then return '' end
    local whole, fraction, length = read('>xI7I7B', value)
    local size = #value - 16 - length
    if whole > HORIZON or size <= 0 or size % MARK_SIZE > 0 then return '' end
    marks_of[key], work = { text = sub(value, -size), whole = whole, fraction = fraction }, work + size / 250
    return sub(value, 17, 16 + length)
  end

  function marks.lower(key, ask)
    lower(marks_of[key], whole_of[key], fraction_of[key], time_of[key], ask.period)
  end

  function marks.follow(key, ask, to)
    local own, period = marks_of[key], ask.period
    work = work + 10 + #own.text / 600
    local from, whole, fraction, held = time_of[key], whole_of[key], fraction_of[key], held_of[key]
    while from < to do
      local till = held and math.min(held.release, to) or to
      whole, fraction = drain(ask, whole, fraction, from, till)
      lower(own, whole, fraction, from, period)
      whole, fraction, held = level_at(key, ask, till)
      local first, joining = count_until(own, from) + 1, {}
      for index = first, count_until(own, till) do
        local time, layer, layer_fraction, open = mark_at(own, index)
        local room, room_fraction = less(whole, fraction, own.whole, own.fraction, period)
        if room < layer then layer, layer_fraction = room, room_fraction end
        own.whole, own.fraction = plus(own.whole, own.fraction, layer, layer_fraction, period)
        joining[#joining + 1], work = mark(time, layer, layer_fraction, open), work + 2
      end
      if joining[1] then splice(own, first, first + #joining - 1, table.concat(joining)) end
      from = till
    end
  end

  function marks.note_charge(key, ask, time)
    local own, at, period = marks_of[key] or { text = '', whole = 0, fraction = 0 }, time_of[key], ask.period
    local count = count_until(own, time)
    local first, whole, fraction, open = count, 0, 0, 0
    if count > 0 and mark_at(own, count) == time then
      whole, fraction, open = select(2, mark_at(own, count))
    elseif not ask.estimates then
      return
    else
      if #own.text >= MOST * MARK_SIZE then
        local index = 2 + time % (MOST - 1)
        add_open(own, index - 1, (select(4, mark_at(own, index))))
        remove(own, index, at, period)
        count = count_until(own, time)
      end
      first = count + 1
    end
    if time == at then
      local more, more_fraction = less(whole_of[key], fraction_of[key], own.whole, own.fraction, period)
      whole, fraction = plus(whole, fraction, more, more_fraction, period)
      own.whole, own.fraction = whole_of[key], fraction_of[key]
    elseif ask.estimates then
      whole = math.min(whole + ask.cost, MAX_USED)
    end
    splice(own, first, count, mark(time, whole, fraction, open + (ask.estimates or 0)))
    marks_of[key] = own
  end

  function marks.give_back(key, ask, given, given_fraction)
    local own, at, time, period = marks_of[key], time_of[key], ask.receipt_time, ask.period
    local below, whole, fraction = time - 1, 0, 0
    if ask.op == CANCEL then
      whole, fraction = drain(ask, ask.cost, 0, time, at)
      whole, fraction = less(given, given_fraction, whole, fraction, period)
    elseif ask.estimates then
      below, whole = time, ask.cost
    end
    local lacking, lacking_fraction = take(own, count_until(own, below), whole, fraction, period)
    whole, fraction = less(whole, fraction, lacking, lacking_fraction, period)
    lacking, lacking_fraction = less(given, given_fraction, whole, fraction, period)
    whole, fraction = plus(whole, fraction, lacking, lacking_fraction, period)
    local count = count_until(own, below) + 1
    while lacking + lacking_fraction > 0 and count <= count_until(own, at) do
      lacking, lacking_fraction = take(own, count, lacking, lacking_fraction, period)
      count = 1
    end
    return whole, fraction
  end

  -- The end of a refund by receipt.
  function marks.close(key, ask)
    local own = marks_of[key]
    local index = ask.estimates and count_until(own, ask.receipt_time) or 0
    if index > 0 and add_open(own, index, -1) <= 0 then remove(own, index, time_of[key], ask.period) end
    marks.lower(key, ask)
  end

  return marks
end
