-- Most calls only admit requests that will not wait, with one step for each key. That is done here,
-- from stored value to stored value, at a fraction of the cost of the full machines, which then
-- need not even be defined. Whatever is less plain is left to them, untouched.
--
-- The two `after` functions return nothing for such a case, or else the step's report and the
-- arguments of `store`.

local function meter_after(key, ask, times)
  local value, period, whole, fraction = values[key], ask.period, 0, 0
  if value then
    if #value ~= 22 then return end
    local form, time
    form, time, whole, fraction = read('>BI7I7I7', value)
    if form ~= 1 or time > now or whole > HORIZON or fraction >= period then return end
    local elapsed = now - time
    if ask.algorithm == INTERVAL then elapsed = elapsed - now % period + time % period end
    local by_whole, by_fraction = muldiv(elapsed, ask.drain_rate, 0, period)
    whole, fraction = whole - by_whole, fraction - by_fraction
    if fraction < 0 then whole, fraction = whole - 1, fraction + period end
    if whole < 0 then whole, fraction = 0, 0 end
  end
  whole = whole + times * ask.cost
  if (fraction > 0 and whole + 1 or whole) > ask.capacity then return end
  -- This is only for the TTL, so it may be a little long.
  local wait = (whole * period + fraction) / ask.drain_rate + (ask.algorithm == INTERVAL and period or 0)
  return '', pack('>BI7I7I7', 1, now, whole, fraction), ttl(wait < HORIZON and wait or HORIZON)
end

-- What every ledger charged now under this ask has in common.
local function prepare(ask)
  local period, expiry, reach = ask.period, now + ask.period, 0
  if ask.algorithm == FIXED_WINDOW then expiry = expiry - expiry % period end
  if ask.algorithm == SLIDING_COUNTER then
    local _, into_slot = muldiv(expiry % period, ask.slots, 0, period)
    reach = (into_slot - into_slot % ask.slots) / ask.slots
  end
  local kept = kept_until(expiry, period)
  ask.common = { expiry, expiry - reach, kept - (period - period % 8) / 8, ttl(kept - now) }
  return ask.common
end

local function ledger_after(key, ask, times)
  local common, value, units = ask.common or prepare(ask), values[key], times * ask.cost
  local expiry, shares_from, keeps_ttl_after, seconds = common[1], common[2], common[3], common[4]
  local time, expiry_width, total_width, first, last, places, newest, total, used
  if value then
    time, expiry_width, total_width, first, last, places, newest, total, used = read_header(value)
    if not time or time > now or newest > expiry then return end
  end
  if not value or newest <= now then
    if units > ask.capacity then return end
    return pack(REPORT, times, 0, 0, units, expiry - now, expiry - now, expiry),
      pack(HEADER, 3, width_for(ask.period, 1), width_for(ask.capacity, 1), now, 1, 1, 0, expiry, units, units),
      seconds
  end

  local shares, size = newest >= shares_from, expiry_width + total_width
  local expiry_modulus, total_modulus = MODULUS[expiry_width], MODULUS[total_width]
  local format = (first < last or not shares) and entry_format(expiry_width, total_width)
  local oldest, piece, piece_offset = shares and expiry or newest, value, 0
  while first < last do
    local offset = HEADER_SIZE + (first - 1) * size
    if offset + size > piece_offset + #piece then
      if piece_offset > 0 then return end
      piece, piece_offset = call('GETRANGE', KEYS[key], offset, offset + 8 * size - 1), offset
      if #piece < size then return end
    end
    local low_expiry, low_total = read(format, piece, offset - piece_offset + 1)
    local entry_expiry = newest - (newest - low_expiry) % expiry_modulus
    if entry_expiry > now then
      oldest = entry_expiry
      break
    end
    first, used = first + 1, (total - low_total) % total_modulus
  end
  used = used + units
  if used > ask.capacity or used >= total_modulus or expiry - oldest >= expiry_modulus then return end

  local entry, entries_end = '', HEADER_SIZE + (last - 1) * size
  if not shares then entry, last = pack(format, newest % expiry_modulus, total % total_modulus), last + 1 end
  total, seconds = (total + units) % HORIZON, newest <= keeps_ttl_after and seconds
  local report = pack(REPORT, times, 0, 0, used, expiry - now, oldest - now, expiry)
  if HEADER_SIZE + places * size > PIECE then
    if last > places + 1 then return end
    return report, pack(HEADER, 3, expiry_width, total_width, now, first, last, places, expiry, total, used),
      seconds, entry, entries_end
  end
  places = last - first
  if HEADER_SIZE + places * size > PIECE then return end
  local entries = places > 0 and sub(value, HEADER_SIZE + (first - 1) * size + 1, entries_end) or ''
  return report,
    pack(HEADER_AND_ENTRIES, 3, expiry_width, total_width, now, 1, places + 1, places, expiry, total, used,
      entries, entry),
    seconds
end

-- Without `seconds` the key keeps its TTL. With an `entry`, `value` is only a long ledger's header.
local function store(key, value, seconds, entry, entry_offset)
  local name = KEYS[key]
  if entry then
    if entry ~= '' then call('SETRANGE', name, entry_offset, entry) end
    call('SETRANGE', name, '0', value)
    if seconds then call('EXPIRE', name, seconds) end
  elseif seconds then
    call('SET', name, value, 'EX', seconds)
  else
    call('SET', name, value, 'KEEPTTL')
  end
end

-- Steps are numbered as their keys here. A step that is done has its report in `done`.
local done, done_count = {}, 0
if step_count == key_count then
  -- The members of a set so far, or false once one of them is not plain.
  local set, set_end = false, 0
  for key = 1, key_count do
    local ask, times, set_size = read('>xxHHB', request, position + 7 * key - 7)
    ask = asks[ask]
    if set_size > 1 then set, set_end = {}, key + set_size - 1 end
    local report, value, seconds, entry, entry_offset
    -- In a set, a leaky bucket delays the others.
    if ask.at_once and (set_size == 1 or set and ask.algorithm ~= LEAKY_BUCKET) then
      report, value, seconds, entry, entry_offset = (ask.is_meter and meter_after or ledger_after)(key, ask, times)
    end
    reply[key + 1], done[key] = ask.is_meter and values[key] or '\0', false
    if not report then
      set = false
    elseif set_size == 1 then
      store(key, value, seconds, entry, entry_offset)
      done[key], done_count = report, done_count + 1
    else
      set[#set + 1] = { key, report, value, seconds, entry, entry_offset }
      for i = 1, key == set_end and #set or 0 do
        local member = set[i]
        store(member[1], member[3], member[4], member[5], member[6])
        done[member[1]], done_count = member[2], done_count + 1
      end
    end
  end
  if done_count == key_count then
    for key = 1, key_count do reply[key_count + 1 + key] = done[key] end
    return table.concat(reply)
  end
end
