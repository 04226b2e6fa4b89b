-- A ledger that is too long to edit or copy whole. Runs of its entries are folded away into pages,
-- and each is stood in for by one entry with the expiry and total of its last. Those are folded in
-- turn, so the array stays short, and a search unfolds only the path to what it finds. The first
-- and last entries are never folded.
--
-- A fold is a number: its place times 256, plus its height. The place is a page or, if SLICE is
-- added, the last of up to WIDTH ^ height entries in the array that the ledger had before. So to
-- start folding moves no entries.
--
-- A list's `shelf` has the rest of its header, the pages that have been unfolded (`spare`), and
-- those whose entries have all been dropped (`dead`). Entries up to `changed_front` are yet to be
-- written.

-- `array` has what is needed of ledger.lua.
local function load_folding(array)
  local folding = {}
  local EXPIRY, TOTAL, HEADER_SIZE, PLACES = array.EXPIRY, array.TOTAL, array.HEADER_SIZE, array.PLACES
  local WIDTH, PAGE_SIZE, stored, write, get = array.WIDTH, array.PAGE_SIZE, array.stored, array.write, array.get

  local SLICE, FOLDED = 128, array.layout_of(7, 7, true)
  -- Places before the first entry, so that unfolding there need not move the later ones.
  local ROOM = 128
  -- The longer header overwrites no more entries of the old array than this.
  local OVERWRITTEN = 8

  local function shelf_to_change(list)
    local shelf = list.shelf
    shelf.spare, shelf.dead = shelf.spare or {}, shelf.dead or {}
    return shelf
  end

  local function height_of(fold)
    return fold and fold % SLICE or 0
  end

  local function page_of(list, fold)
    local page = (fold - fold % 256) / 256
    return fold % 256 < SLICE and page >= 1 and page <= list.shelf.pages and page
  end

  local function offset_of(list, page)
    return list.shelf.start + PLACES * FOLDED.size + (page - 1) * PAGE_SIZE
  end

  -- Returns the next free page, and the fields of the entries in one row.
  local function read_page(list, page)
    local piece, start = stored(list, offset_of(list, page), PAGE_SIZE)
    local next_free, count = read('>I4B', piece, start)
    local fields = { read('>' .. string.rep('I7I7I5', math.min(count, WIDTH)), piece, start + 5) }
    fields[#fields] = nil
    return next_free, fields
  end

  -- As the fields of a page.
  local function read_slice(list, last, height, expiry)
    local shelf, stride, fields = list.shelf, WIDTH ^ (height - 1), {}
    local layout = shelf.layout
    local count = math.min(floor((last - shelf.first) / stride), WIDTH - 1)
    if height == 1 then stored(list, HEADER_SIZE + (last - count - 1) * layout.size, (count + 1) * layout.size) end
    local function entry(index)
      return read(layout.format, stored(list, HEADER_SIZE + (index - 1) * layout.size, layout.size))
    end
    local last_expiry, last_total = entry(last)
    for index = last - count * stride, last, stride do
      local its_expiry, its_total = entry(index)
      fields[#fields + 1] = expiry - (last_expiry - its_expiry) % layout.expiry_modulus
      fields[#fields + 1] = (last_total - its_total) % layout.total_modulus
      fields[#fields + 1] = height > 1 and index * 256 + SLICE + height - 1 or 0
    end
    return fields
  end

  -- Whether these fields could be those of an entry with this expiry and count.
  local function fit(fields, expiry, count)
    local earlier = 0
    for i = 1, #fields, 3 do
      if fields[i] <= earlier or fields[i + 1] >= count then return false end
      earlier, count = fields[i], fields[i + 1]
    end
    return earlier == expiry and count == 0
  end

  -- Replaces one entry with those that it stands for.
  function folding.unfold(list, index)
    local fold, folds, shelf, total = list.folds[index], list.folds, shelf_to_change(list), list[-index]
    local page, place, height, fields = page_of(list, fold), (fold - fold % 256) / 256, height_of(fold), {}
    if page then
      fields, shelf.spare[#shelf.spare + 1] = select(2, read_page(list, page)), page
    elseif fold % 256 > SLICE and place >= shelf.first and shelf.first > OVERWRITTEN and height < 8 then
      fields = read_slice(list, place, height, list[index])
    end
    -- What cannot be read counts as one hit, and so for too long.
    if not fit(fields, list[index], total - array.total_before(list, index)) then fields = { list[index], 0, 0 } end
    local more = #fields / 3 - 1
    folds[index], work = nil, work + 80
    if index - list.first <= WIDTH and list.first > more then
      for i = list.first, index - 1 do
        list[i - more], list[more - i] = get(list, i, EXPIRY), list[-i]
        fold, folds[i] = folds[i], nil
        folds[i - more] = fold
      end
      shelf.changed_front = math.max(shelf.changed_front or 0, index)
      list.first, index = list.first - more, index - more
    else
      shelf.is_untidy, work = true, work + (shelf.is_untidy and 0 or 250)
      array.edit_from(list, index, 0, more)
    end
    for i = 1, #fields, 3 do
      list[index], list[-index], fold = fields[i], total - fields[i + 1], fields[i + 2]
      folds[index], index = height_of(fold) > 0 and height_of(fold) < height and fold or nil, index + 1
    end
  end

  function folding.open_ends(list)
    if list.first > list.last then return end
    get(list, list.first, TOTAL)
    while list.folds[list.first] do folding.unfold(list, list.first) end
    while list.folds[list.last] do folding.unfold(list, list.last) end
  end

  -- Notes that these entries are about to be dropped. Their pages' own folds are found when the
  -- pages are used again.
  function folding.discard(list, first, last)
    local dead = shelf_to_change(list).dead
    for index = first, last do
      local fold = get(list, index, TOTAL) and list.folds[index]
      if fold then dead[#dead + 1], list.folds[index], work = page_of(list, fold) or nil, nil, work + 4 end
    end
  end

  -- Replaces a list with the entries that `each_entry` adds. It is folded if it has a shelf.
  local function copy_of(list, layout, shelf, each_entry)
    local before, places = shelf and ROOM or 0, shelf and PLACES or 0
    local copy = array.new_list(list.key, list.piece, layout, before + 1, before, places, list.stored_expiry, 0, 0)
    copy.piece_offset, copy.dropped, copy.changed = list.piece_offset, list.dropped, before + 1
    copy.folds, copy.shelf = shelf and {}, shelf
    each_entry(function(expiry, total, fold)
      local last = copy.last + 1
      copy.last, copy[last], copy[-last] = last, expiry, total
      if fold then copy.folds[last] = fold end
    end)
    array.ledgers[list.key] = copy
    return copy
  end

  -- Returns the list that takes this one's place.
  function folding.start(list)
    local first, last, height = list.first + OVERWRITTEN, list.changed - 1, 1
    while WIDTH ^ (height + 1) <= last - first do height = height + 1 end
    local shelf = {
      layout = list.layout, first = first, start = math.max(HEADER_SIZE + list.places * list.layout.size, array.PIECE),
      pages = 0, free = 0, spare = {}, dead = {}, is_untidy = true,
    }
    work = work + 400
    return copy_of(list, FOLDED, shelf, function(add)
      local function add_range(from, to, stride, is_slice)
        for index = from, to, stride do
          add(get(list, index, EXPIRY), list[-index], is_slice and index * 256 + SLICE + height)
        end
      end
      add_range(list.first, math.min(first - 1, last), 1)
      if first <= last then add_range(first + (last - first) % WIDTH ^ height, last, WIDTH ^ height, true) end
      add_range(math.max(last + 1, list.first), list.last, 1)
    end)
  end

  local function new_page(list)
    local shelf = list.shelf
    local page = table.remove(shelf.spare)
    if page then return page end
    page = table.remove(shelf.dead) or shelf.free
    if page == 0 then
      shelf.pages = shelf.pages + 1
      return shelf.pages
    end
    local next_free, fields = read_page(list, page)
    if page == shelf.free then shelf.free = next_free <= shelf.pages and next_free or 0 end
    for i = 3, #fields, 3 do shelf.dead[#shelf.dead + 1] = page_of(list, fields[i]) or nil end
    return page
  end

  -- Folds the runs of one height, and returns whether any are higher. A run between higher entries
  -- goes whole, and any other in full pages, so heights rise to one peak and few entries have each.
  local function fold_runs(list, height)
    local folds, kept, index, has_higher = list.folds, list.first - 1, list.first, false
    local function keep(last, fold)
      kept, index, has_higher = kept + 1, last + 1, has_higher or height_of(fold) > height
      list[kept], list[-kept], folds[kept] = list[last], list[-last], fold
    end
    local function put_away(last)
      local page, each = new_page(list), { pack('>I4B', 0, last - index + 1) }
      for i = index, last do each[#each + 1] = pack(FOLDED.format, list[i], list[-last] - list[-i], folds[i] or 0) end
      write(list, offset_of(list, page), table.concat(each))
      keep(last, page * 256 + height + 1)
    end
    keep(index)
    while index < list.last do
      local last = index - 1
      while last + 1 < list.last and height_of(folds[last + 1]) == height do last = last + 1 end
      local rises = height_of(folds[last + 1]) > height
      if rises and height_of(folds[kept]) > height then
        for pages = math.ceil((last - index + 1) / WIDTH), 1, -1 do
          put_away(index - 1 + math.ceil((last - index + 1) / pages))
        end
      end
      for _ = 1, rises and (last - index + 1) % WIDTH or 0 do keep(index, folds[index]) end
      while last - index + 1 >= WIDTH do put_away(index + WIDTH - 1) end
      while index <= last + 1 and index < list.last do keep(index, folds[index]) end
    end
    keep(list.last)
    list.last = kept
    return has_higher
  end

  -- Writes the pages, and returns the list whose array is then to be written.
  function folding.tidy(list)
    local shelf, layout = shelf_to_change(list), FOLDED
    if shelf.is_untidy or list.last > PLACES then
      array.load_from(list, list.first)
      local most = 0
      for index = list.first, list.last do most = most + WIDTH ^ height_of(list.folds[index]) end
      if most <= array.FAR / 2 then
        -- Unfolding changes indices, but not how far later entries are from the last.
        for from_last = 0, most - 1 do
          while list.last - from_last > list.first and list.folds[list.last - from_last] do
            folding.unfold(list, list.last - from_last)
          end
        end
        layout = array.layout_for(list[list.last] - list[list.first], list[-list.last] - list.dropped, 1, 1)
        shelf = nil
      else
        local height = 0
        while fold_runs(list, height) do height = height + 1 end
      end
      list = copy_of(list, layout, shelf, function(add)
        for index = list.first, list.last do add(list[index], list[-index], list.folds[index]) end
      end)
    elseif shelf.changed_front then
      local each = {}
      for i = list.first, math.min(shelf.changed_front, list.changed - 1) do
        each[#each + 1] = pack(FOLDED.format, get(list, i, EXPIRY), list[-i] % HORIZON, list.folds[i] or 0)
      end
      write(list, shelf.start + (list.first - 1) * FOLDED.size, table.concat(each))
    end
    -- A spare page's entries are in use elsewhere, so their number is cleared.
    for fields, pages in pairs(shelf and { ['>I4'] = shelf.dead, ['>I4B'] = shelf.spare } or {}) do
      for _, page in ipairs(pages) do
        write(list, offset_of(list, page), pack(fields, shelf.free, 0))
        shelf.free = page
      end
    end
    return list
  end

  return folding
end
