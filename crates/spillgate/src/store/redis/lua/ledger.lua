-- The ledger. Its value is a header, which holds the newest entry, then an array of the others with
-- room to append. A long one is read and written in pieces, so a decision costs the same at any
-- length. An entry keeps only as many low bytes of its expiry and running total as it takes to tell
-- how far they are behind the newest's.
--
-- In memory, entries `first` to `last` are live, with their expiry at [i] and their running total at
-- [-i] once they have been read. Those from `changed` on are yet to be written. One that has `folds`
-- and a `shelf` is described in folds.lua.

local function load_ledger()
  local ledger = {}
  local ledgers, found_shelves = {}, {}

  local function folding()
    return ledger.add_edits().folding
  end

  local EXPIRY, TOTAL = 1, -1

  -- Form 3; bytes of an expiry and of a total; time; first, last and places in the array; the newest
  -- expiry and total; the sum of all counts.
  local HEADER, HEADER_SIZE = '>BBBI7I4I4I4I7I7I7', 43
  -- A ledger up to this size is rewritten whole, and a longer one in place.
  local PIECE = 256
  -- Past the first piece, a decision mostly needs only the next entry or two.
  local READ_AHEAD = 48
  -- An edit rewrites up to this many entries, and a full array is copied up to this many bytes.
  -- A ledger that needs more is folded.
  local FAR, COPIED = 512, 512 * 1024
  -- Form 8 has the sizes of its old array in the header, and adds: the first entry there, where the
  -- new array starts, the number of pages, and the first free one.
  local SHELF, PLACES = '>I4I4I4I4', 640
  -- A page is the next free one, the number of entries, and for each: expiry, total after it, fold.
  local WIDTH, FOLDED_SIZE = 32, 19
  local PAGE_SIZE = 5 + WIDTH * FOLDED_SIZE
  -- Redis copies a string as it grows, which for 5 MB takes 2 ms. So each further PART pages have a
  -- key of their own. So does all that follows an old array which is too long to copy.
  local PART = 8192
  local MODULUS = { 2 ^ 8, 2 ^ 16, 2 ^ 24, 2 ^ 32, 2 ^ 40, 2 ^ 48, 2 ^ 52 }

  local layouts = {}
  local function layout_of(expiry_width, total_width, has_folds)
    local id = has_folds and 0 or expiry_width * 8 + total_width
    layouts[id] = layouts[id] or {
      expiry_width = expiry_width, total_width = total_width,
      size = expiry_width + total_width + (has_folds and 5 or 0),
      expiry_modulus = MODULUS[expiry_width], total_modulus = MODULUS[total_width],
      format = format(has_folds and '>I%dI%dI5' or '>I%dI%d', expiry_width, total_width),
    }
    return layouts[id]
  end

  -- The narrowest layout, from these widths up, for entries that span this much time and total.
  local function layout_for(span, count, expiry_width, total_width)
    while expiry_width < 7 and span >= MODULUS[expiry_width] do expiry_width = expiry_width + 1 end
    while total_width < 7 and count >= MODULUS[total_width] do total_width = total_width + 1 end
    return layout_of(expiry_width, total_width)
  end

  local function name_of_part(key, part)
    return KEYS[key] .. ':' .. digits(part)
  end

  -- The key that has this place in a ledger's value, and the place there.
  local function locate(list, offset)
    local shelf = list.shelf
    if not shelf or offset < shelf.start then return KEYS[list.key], offset end
    local into_pages = offset - shelf.start - PLACES * FOLDED_SIZE
    local part = floor(math.max(into_pages, 0) / (PART * PAGE_SIZE))
    if part > 0 then return name_of_part(list.key, part), into_pages % (PART * PAGE_SIZE) end
    if shelf.start > 2 * COPIED then return name_of_part(list.key, 0), offset - shelf.start end
    return KEYS[list.key], offset
  end

  local function write(list, offset, text)
    local name, start = locate(list, offset)
    call('SETRANGE', name, digits(start), text)
    if name ~= KEYS[list.key] then
      list.shelf.written = list.shelf.written or {}
      list.shelf.written[name] = true
    end
  end

  local function expire_parts(key, shelf, seconds)
    for part = shelf.start > 2 * COPIED and 0 or 1, math.max(shelf.pages - 1, 0) / PART do
      call('EXPIRE', name_of_part(key, part), seconds)
    end
  end

  -- `size` bytes of the stored value, as a string and the position in it at which they start.
  local function stored(list, offset, size)
    local piece, piece_offset = list.piece, list.piece_offset or 0
    if offset < piece_offset or offset + size > piece_offset + #piece then
      local name, start = locate(list, offset)
      piece = call('GETRANGE', name, digits(start), digits(start + math.max(size, READ_AHEAD) - 1))
      piece_offset, work = offset, work + 3
      if #piece < size then piece = piece .. string.rep('\0', size - #piece) end
      list.piece, list.piece_offset = piece, piece_offset
    end
    return piece, offset - piece_offset + 1
  end

  -- Returns an entry's EXPIRY or TOTAL.
  local function get(list, index, field)
    if not list[index] then
      local layout, newest, newest_total = list.layout, list.stored_expiry, list.stored_total
      local start = list.shelf and list.shelf.start or HEADER_SIZE
      local expiry, total, fold = read(layout.format, stored(list, start + (index - 1) * layout.size, layout.size))
      if list.shelf and fold > 0 then list.folds[index] = fold end
      list[index] = newest - (newest - expiry) % layout.expiry_modulus
      list[-index] = newest_total - (newest_total - total) % layout.total_modulus
    end
    return list[index * field]
  end

  -- The first entry whose field is at least `least`, or the index after the last.
  local function find(list, field, least)
    local low, last = list.first, list.last
    if low > last or list[last * field] < least then return last + 1 end
    local high, stride = low, 1
    while (list[high * field] or get(list, high, field)) < least do
      low, high, stride = high + 1, math.min(high + stride, last), stride * 2
    end
    while low < high do
      local middle = floor((low + high) / 2)
      if get(list, middle, field) >= least then high = middle else low = middle + 1 end
    end
    if not (list.folds and list.folds[low]) then return low end
    folding().unfold(list, low)
    return find(list, field, least)
  end

  local function total_before(list, index)
    return index > list.first and get(list, index - 1, TOTAL) or list.dropped
  end

  -- After a charge: counts the work of a rewrite that it has made necessary, or avoids a long one.
  local function make_room(list)
    local last, layout = list.last, list.layout
    local length = last - list.first
    local widens = list[-last] - list.dropped >= layout.total_modulus
      or list[last] - list[list.first] >= layout.expiry_modulus
    if not widens and last <= list.places + 1 then return end
    if not list.folds and (widens and length > FAR or length * layout.size > COPIED) then
      folding().start(list)
    else
      work = work + ((widens or list.folds) and length * 1.5 or length * layout.size / 150)
      if list.folds then work = work + math.min(list.shelf.pages, PART) / 4 end
    end
  end

  -- When a hit that goes ahead at `time` stops counting.
  local function expiry_of(ask, time)
    local period, algorithm = ask.period, ask.algorithm
    if algorithm > FIXED_WINDOW then return time + period end
    local origin = 0
    if algorithm == CALENDAR then
      for _, edge in ipairs(ask.edges) do
        if time < edge then return edge end
        origin = edge
      end
    end
    return time - (time - origin) % period + period
  end

  local function share_entry(ask, earlier, later)
    if ask.algorithm ~= SLIDING_COUNTER then return earlier == later end
    local _, into_slot = muldiv(later % ask.period, ask.slots, 0, ask.period)
    return (later - earlier + 0.0) * ask.slots <= into_slot
  end

  -- Lua sizes a table by its constructor, and growing it costs more than the rest of a decision. This
  -- one has room for three entries.
  local function new_list(key, value, layout, first, last, places, expiry, total, count)
    return {
      key = key, piece = value, layout = layout, first = first, last = last, changed = last, places = places,
      stored_expiry = expiry, stored_total = total, dropped = total - count,
      [last] = expiry, [-last] = total,
    }
  end

  function ledger.clear(key)
    time_of[key], ledgers[key] = 0, false
  end

  function ledger.load(key, value)
    if #value < HEADER_SIZE then return end
    if #value > 4096 then work = work + #value / 250 end
    local form, expiry_width, total_width, time, first, last, places, expiry, total, count = read(HEADER, value)
    if not (MODULUS[expiry_width] and MODULUS[total_width] and first >= 1 and first <= last
      and last <= places + 1 and time < EXACT and expiry < EXACT and total < HORIZON and count < HORIZON
      and (#value >= PIECE or #value >= HEADER_SIZE + places * (expiry_width + total_width)))
    then return end
    local list = new_list(key, value, layout_of(expiry_width, total_width), first, last, places, expiry, total, count)
    if form == 8 and #value >= PIECE and places == PLACES then
      local old_first, start, pages, free = read(SHELF, value, HEADER_SIZE + 1)
      if start < PIECE or start > 2 ^ 29 or pages > 2 ^ 20 or free > pages then return end
      list.shelf = { layout = list.layout, first = old_first, start = start, pages = pages, free = free }
      list.layout, list.folds, found_shelves[key] = layout_of(7, 7, true), {}, list.shelf
    elseif form ~= 3 then
      return
    end
    time_of[key], ledgers[key] = time, list
  end

  function ledger.save(key, ask)
    local list, name = ledgers[key], KEYS[key]
    if list and list.shelf and (list.shelf.spare or list.last > list.places) then list = folding().tidy(list) end
    -- To delete many large keys at once would take too long.
    if found_shelves[key] and not (list and list.shelf) then expire_parts(key, found_shelves[key], '1') end
    if not list then return call('DEL', name) end
    local folds, shelf = list.folds, list.shelf
    local first, last, places, layout = list.first, list.last, list.places, list.layout
    local expiry, total = list[last], list[-last]
    local span, count = expiry - (list[first] or get(list, first, EXPIRY)), total - list.dropped
    local widened = span >= layout.expiry_modulus or count >= layout.total_modulus
    if widened then layout = layout_for(span, count, layout.expiry_width, layout.total_width) end
    local size, changed = layout.size, list.changed
    if widened or changed < first then changed = first end

    -- Mostly there is just one to write, which needs no table.
    local entries, each = '', changed < last - 1 and {}
    for i = changed, last - 1 do
      local low_expiry = (list[i] or get(list, i, EXPIRY)) % layout.expiry_modulus
      entries = pack(layout.format, low_expiry, list[-i] % layout.total_modulus, folds and folds[i] or 0)
      if each then each[i - changed + 1] = entries end
    end
    if each then entries = table.concat(each) end

    local in_place = not widened and last <= places + 1 and HEADER_SIZE + places * size > PIECE
    if in_place then
      local offset = (shelf and shelf.start or HEADER_SIZE) + (changed - 1) * size
      if entries ~= '' then write(list, offset, entries) end
    else
      if changed > first then
        local length = (changed - first) * size
        local piece, start = stored(list, HEADER_SIZE + (first - 1) * size, length)
        entries = sub(piece, start, start + length - 1) .. entries
      end
      first, last, places = 1, last - first + 1, last - first
      if HEADER_SIZE + #entries > PIECE then
        places = places + floor(places / 4)
        entries = entries .. string.rep('\0', places * size - #entries)
      end
    end
    if shelf then layout = shelf.layout end
    local header = pack(HEADER, shelf and 8 or 3, layout.expiry_width, layout.total_width, time_of[key], first, last,
      places, expiry, total % HORIZON, count)
    if shelf then header = header .. pack(SHELF, shelf.first, shelf.start, shelf.pages, shelf.free) end

    -- The key lives to the end of the eighth of a period in which its newest entry expires, so most
    -- writes can leave the TTL alone.
    local eighth = (ask.period - ask.period % 8) / 8
    local kept_until, stored_expiry = expiry + -expiry % eighth, list.stored_expiry
    local keeps_ttl = list.piece ~= '' and stored_expiry + -stored_expiry % eighth == kept_until
    if in_place then
      call('SETRANGE', name, '0', header)
      if not keeps_ttl then call('EXPIRE', name, ttl(kept_until - now)) end
      if shelf and not keeps_ttl then expire_parts(key, shelf, ttl(kept_until - now)) end
      for part in pairs(shelf and shelf.written or {}) do call('EXPIRE', part, ttl(kept_until - now)) end
    elseif keeps_ttl then
      call('SET', name, header .. entries, 'KEEPTTL')
    else
      call('SET', name, header .. entries, 'EX', ttl(kept_until - now))
    end
  end

  function ledger.used(key, _, at)
    local list = ledgers[key]
    if not list or list.first > list.last or list[list.last] <= at then return 0 end
    local none_expired = (list[list.first] or get(list, list.first, EXPIRY)) > at
    return list[-list.last] - (none_expired and list.dropped or total_before(list, find(list, EXPIRY, at + 1)))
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

  -- `expiry` is given only for a hit that went ahead earlier.
  function ledger.charge(key, ask, at, lead, cost, expiry)
    local list = ledgers[key]
    expiry = expiry or expiry_of(ask, at + lead)
    time_of[key] = at
    if not list or list.first > list.last or list[list.last] <= at then
      ledgers[key] = new_list(key, '', layout_for(ask.period, ask.capacity, 1, 1), 1, 1, 0, expiry, cost, cost)
      return expiry
    end
    local live = list.first
    if (list[live] or get(list, live, EXPIRY)) <= at then
      live = find(list, EXPIRY, at + 1)
      local dropped = total_before(list, live)
      for index = list.first + 1, list.folds and live - 1 or 0 do
        if get(list, index, TOTAL) and list.folds[index] then folding().discard(list, index, index) end
      end
      list.dropped, list.first = dropped, live
    end

    local last = list.last
    if expiry >= list[last] then
      local index = share_entry(ask, list[last], expiry) and last or last + 1
      list.last, list[index], list[-index] = index, expiry, list[-last] + cost
    else
      list = ledger.add_edits().insert(list, ask, expiry, cost)
    end
    if list.last - list.first > 16 then make_room(list) end
    return expiry
  end

  -- Adds what a plain check never needs.
  function ledger.add_edits()
    if ledger.folding then return ledger end

    -- Reads the entries from `index` on, in one piece.
    local function load_from(list, index)
      local start, size, unread = list.shelf and list.shelf.start or HEADER_SIZE, list.layout.size, list.changed - index
      if unread > 1 then stored(list, start + (index - 1) * size, unread * size) end
      for i = index, index + unread - 1 do get(list, i, TOTAL) end
      work = work + math.max(unread, 0) * 1.5
    end

    -- Adds to the totals from `index` on, and moves those entries by `shift` places.
    local function edit_from(list, index, amount, shift)
      local from, to, direction = index, list.last, 1
      load_from(list, index)
      work = work + (to - from) / 4
      if shift > 0 then from, to, direction = to, from, -1 end
      for i = from, to, direction do list[i + shift], list[-i - shift] = list[i], list[-i] + amount end
      local folds = shift ~= 0 and list.folds
      if folds then
        for i = from, to, direction do folds[i + shift], folds[i] = folds[i], nil end
      end
      list.last = list.last + shift
      list.changed = math.min(list.changed, index, index + shift, list.last)
      if list.last >= list.first then get(list, list.last, TOTAL) end
    end

    local function take(list, index, cost)
      local count = get(list, index, TOTAL) - total_before(list, index)
      if index == list.first and index < list.last then
        list.dropped, list.first = list.dropped + math.min(count, cost), count > cost and index or index + 1
      elseif count > cost then
        edit_from(list, index, -cost, 0)
      else
        edit_from(list, index + 1, -count, -1)
      end
      if list.folds then folding().open_ends(list) end
    end

    -- As `find` for an expiry, where that entry is to be edited. Also returns the list to edit.
    local function find_to_edit(list, expiry, is_adding)
      local index = find(list, EXPIRY, expiry)
      if list.folds or index == list.first and not is_adding or list.last - index <= FAR then return index, list end
      list = folding().start(list)
      return find(list, EXPIRY, expiry), list
    end

    -- Records a hit that expires before the newest does, and returns the list.
    function ledger.insert(old_list, ask, expiry, cost)
      local index, list = find_to_edit(old_list, expiry, true)
      if share_entry(ask, expiry, list[index]) then
        edit_from(list, index, cost, 0)
      elseif index > list.first and share_entry(ask, get(list, index - 1, EXPIRY), expiry) then
        index = find(list, EXPIRY, list[index - 1])
        edit_from(list, index, cost, 0)
        list[index] = expiry
      else
        local total = total_before(list, index) + cost
        edit_from(list, index, cost, 1)
        list[index], list[-index] = expiry, total
      end
      return list
    end

    function ledger.backdate(key, ask, at, cost)
      if cost > 0 and ask.receipt_time > at then ledger.charge(key, ask, at, 0, cost, ask.receipt_time) end
    end

    function ledger.pause(key, ask, at)
      if ledger.wait_for(key, ask, at, 0) < ask.min_delay then
        ledger.clear(key)
        ledger.charge(key, ask, at, math.max(ask.min_delay - ask.period, 0), ask.capacity)
      end
    end

    function ledger.refund_newest(key, ask, at)
      local list, cost = ledgers[key], math.min(ask.cost, ledger.used(key, ask, at))
      if cost <= 0 then return end
      local total, index = list[-list.last] - cost, list.last
      if total_before(list, index) > total then index = find(list, TOTAL, total + 1) end
      if list.folds then folding().discard(list, index + 1, list.last) end
      list.last, list.changed = index, math.min(list.changed, index)
      take(list, index, list[-index] - total)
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
        if not is_alone and expiry_of(ask, full_until) < list[list.last] then return end
        index = list.last
      elseif list.last - index > FAR then
        index, list = find_to_edit(list, ask.receipt_time)
      end
      take(list, index, ask.cost)
    end

    ledger.folding = load_folding({
      EXPIRY = EXPIRY, TOTAL = TOTAL, HEADER_SIZE = HEADER_SIZE, PIECE = PIECE, FAR = FAR, PLACES = PLACES,
      WIDTH = WIDTH, PAGE_SIZE = PAGE_SIZE, write = write,
      ledgers = ledgers, layout_of = layout_of, layout_for = layout_for, new_list = new_list,
      stored = stored, get = get, total_before = total_before, load_from = load_from, edit_from = edit_from,
    })
    return ledger
  end

  return ledger
end
