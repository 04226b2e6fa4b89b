-- Plain checks and peeks, in one flat loop. It returns the values that it found, from which the node
-- works out the decisions. At the first that is damaged or unusual, it leaves the rest to steps.lua.
local found, done, last_key, position, ttls, widths, bytes, ages, totals, an_entry, same, longer = { '' }, 0, 0, 1, {}
while position <= #ARGV[2] and done == last_key do
  local kind, new_widths, slots, tick, rate, period, capacity, cost, wanted
  last_key, kind, new_widths, slots, tick, rate, period, capacity, cost, wanted, position =
    read('>HBHHI7I7I7I7I7I7', ARGV[2], position)
  local values, before = kind < 2 and call('MGET', unpack(KEYS, done + 1, last_key)) or {}, done
  -- A ledger's new hit expires when `due`, and joins an entry that expires from `shared` on.
  local ticked, due, eighth = now - now % tick, now - now % tick + period, floor(period / 8)
  local shared, kept = slots > 0 and due - floor(due % period * slots % period / slots) or due, due + -due % eighth
  for key = done + 1, last_key do
    local value, name, new, wait = values[key - before], KEYS[key]
    if kind == 0 then
      local form, time, whole, part = 1, now, 0, 0
      if value and #value == 22 then form, time, whole, part = read('>BI7I7I7', value) elseif value then break end
      if form ~= 1 or time > now or whole > 2^52 or part > 2^45 then break end
      local rest = part - (ticked - time + time % tick + 0.0) * rate
      if rest < -2^52 and whole * 2.0 * period > -rest then break end
      part, whole = rest % period, whole + (rest - rest % period) / period
      if whole < 0 then whole, part = 0, 0 end
      local room = capacity - whole - (part > 0 and 1 or 0)
      if wanted > 0 and room >= cost then
        whole = whole + (room < wanted and room - room % cost or wanted)
        new, wait = pack('>BI7I7I7', 1, now, whole, part), (whole * 1.0 * period + part) / rate
        wait = wait < 2^52 and wait + -wait % tick + ticked - now or 2^52
      end
    else
      if kind == 2 then value = redis.pcall('GETRANGE', name, '0', '1023'); value = value ~= '' and value end
      if value and (#value < 43 or #value > 1023) then break end
      local form, its_widths, time, first, last, places, expiry, total, used = 3, new_widths, 0, 1, 1, 0, 0, 0, 0
      if value then form, its_widths, time, first, last, places, expiry, total, used = read(LEDGER, value) end
      if its_widths ~= widths then
        local of_expiry, of_total = floor(its_widths / 256), its_widths % 256
        if of_expiry < 1 or of_expiry > 6 or of_total < 1 or of_total > 6 then break end
        widths, bytes, ages, totals = its_widths, of_expiry + of_total, 256 ^ of_expiry, 256 ^ of_total
        an_entry, same = format('>I%dI%d', of_expiry, of_total), LEDGER .. 'c0'
        longer = same .. an_entry
      end
      if form ~= 3 or time > now or expiry > due or first < 1 or first > last or last > places + 1
        or total >= 2^52 or used >= 2^52 or value and #value ~= 43 + places * bytes then break end
      if expiry <= now then first, total, used = last, 0, 0 end
      while first < last do
        local its_expiry, its_total = read(an_entry, value, 44 + (first - 1) * bytes)
        if expiry - (expiry - its_expiry) % ages > now then break end
        first, used = first + 1, (total - its_total) % totals
      end
      local room = capacity - used
      local charge = wanted > 0 and room >= cost and (room < wanted and room - room % cost or wanted)
      if charge and (period >= ages or used + charge >= totals) then break end
      local total_after = charge and (total + charge) % 2^52
      wait = expiry <= kept - eighth and kept - now
      if charge and expiry >= shared and not wait then
        call('SETRANGE', name, '0', pack(LEDGER, 3, widths, now, first, last, places, due, total_after, used + charge))
      elseif charge then
        local older = first < last and sub(value, 44 + (first - 1) * bytes, 43 + (last - 1) * bytes) or ''
        places = expiry > now and expiry < shared and last - first + 1 or last - first
        new = pack(places > last - first and longer or same, 3, widths, now, 1, places + 1, places, due,
          total_after, used + charge, older, expiry % ages, total % totals)
      end
    end
    if new then
      local seconds = wait and (wait - wait % 1e6) / 1e6 + margin or 0
      local ttl = ttls[seconds]
      if not ttl then ttl = wait and format('%d', seconds) or 'KEEPTTL'; ttls[seconds] = ttl end
      local set = sets and sets[ttl]
      if set then set[#set + 1] = name; set[#set + 1] = new elseif sets then sets[ttl] = { name, new }
      elseif wait then call('SET', name, new, 'EX', ttl) else call('SET', name, new, ttl) end
    end
    values[key - before], done = value or '\0', key
  end
  found[#found + 1] = table.concat(values, '', 1, done - before)
end
for ttl, set in pairs(sets or {}) do
  set[#set + 1], set[#set + 2] = ttl == 'KEEPTTL' and ttl or 'EX', ttl ~= 'KEEPTTL' and ttl or nil
  call('MSETEX', format('%d', floor((#set - 1) / 2)), unpack(set))
end
found[1] = done > 0 and pack('>BHI7', 254, done, now) or ''
if done == step_count then return table.concat(found) end
