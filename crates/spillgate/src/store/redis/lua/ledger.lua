-- The ledger. Its value is a header, which holds the newest entry, then an array of the others with
-- room to append. A long one is read and written in pieces, so a decision costs the same at any
-- length. An entry keeps only as many low bytes of its expiry and running total as it takes to tell
-- how far they are behind the newest's.
--
-- In memory, entries `first` to `last` are live, with their expiry at [i] and their running total at
-- [-i] once they have been read. Those from `changed` on are yet to be written.

local ledger = {}
local ledgers = {}

local EXPIRY, TOTAL = 1, -1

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
  local time, expiry_width, total_width, first, last, places, expiry, total, count = read_header(value)
  if time then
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
      local piece, start = stored(list, HEADER_SIZE + (first - 1) * size, length)
      entries = sub(piece, start, start + length - 1) .. entries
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
