package io.spillgate.hazelcast;

import java.nio.ByteBuffer;
import java.util.ArrayDeque;
import java.util.ArrayList;
import java.util.Deque;
import java.util.List;

/**
 * The entries of a ledger that has been edited far from its end.
 *
 * <p>Runs of entries are folded away into pages, and each is stood in for by one entry with the
 * expiry of its last. Those are folded in turn, so the head stays short, and a search unfolds only
 * the path to what it finds. A page is a map entry that expires with its last hit.
 *
 * <p>A fold is a number: its place times 256, plus its height. The place is a page or, if {@link
 * #SLICE} is added, the first of up to {@link #WIDTH} ^ height entries in the pages that the ledger
 * had before. So to start folding moves no entries.
 */
final class FoldedEntries extends Entries {
  private static final int WIDTH_BITS = 5;
  private static final int WIDTH = 1 << WIDTH_BITS;
  private static final int SLICE = 128;
  private static final int HIGHEST = 10;
  private static final int HEADER_SIZE = 3 * Long.BYTES;
  private static final int ENTRY_SIZE = 3 * Long.BYTES;

  private record Entry(long expiry, long before, long fold) {
    int height() {
      return (int) fold & SLICE - 1;
    }

    long place() {
      return fold >>> 8;
    }

    Entry movedBy(long amount) {
      return new Entry(expiry, before + amount, fold);
    }
  }

  private final PagedEntries old;

  /** The number of the first old entry that no slice covers. */
  private final long slicesEnd;

  private long lastPage;
  private List<Entry> head = new ArrayList<>();

  /** Pages that have been unfolded. */
  private final Deque<Long> spare = new ArrayDeque<>();

  /** Slices cover the old entries that still count, up to {@code slicesEnd}, which is in a page. */
  FoldedEntries(PagedEntries old, long slicesEnd) {
    super(old.key, old.partition);
    this.old = old;
    this.slicesEnd = slicesEnd;
    total = old.total;
    long first = old.find(old.first(), index -> old.expiry(index) > 0);
    if (first < slicesEnd) {
      int height = 1;
      while (span(height) < slicesEnd - first) {
        height++;
      }
      long fold = first << 8 | SLICE | height;
      head.add(new Entry(old.expiry(slicesEnd - 1), old.before(first), fold));
    }
    for (long index = Math.max(first, slicesEnd); index < old.end(); index++) {
      head.add(new Entry(old.expiry(index), old.before(index), 0));
    }
  }

  FoldedEntries(byte[] key, Partition partition, ByteBuffer in) {
    super(key, partition);
    DamagedValueException.unless(in.remaining() > HEADER_SIZE, key);
    old = new PagedEntries(key, partition);
    slicesEnd = in.getLong();
    lastPage = in.getLong();
    total = in.getLong();
    head = readEntries(in);
    DamagedValueException.unless(0 <= slicesEnd && slicesEnd <= U56.MAX, key);
    DamagedValueException.unless(0 <= lastPage && lastPage <= U56.MAX, key);
    check(head, 0, total, HIGHEST);
  }

  private static long span(int height) {
    return 1L << WIDTH_BITS * height;
  }

  @Override
  long first() {
    return 0;
  }

  @Override
  long end() {
    return head.size();
  }

  @Override
  long expiry(long index) {
    return head.get((int) index).expiry;
  }

  @Override
  long before(long index) {
    return index == head.size() ? total : head.get((int) index).before;
  }

  @Override
  void dropBefore(long index) {
    head.subList(0, (int) index).clear();
  }

  @Override
  void dropFrom(long index) {
    total = before(index);
    head.subList((int) index, head.size()).clear();
  }

  @Override
  void setExpiry(long index, long expiry) {
    head.set((int) index, new Entry(expiry, before(index), 0));
  }

  @Override
  void insert(long index, long expiry) {
    head.add((int) index, new Entry(expiry, before(index), 0));
  }

  @Override
  void add(long index, long amount) {
    head.subList((int) index + 1, head.size()).replaceAll(entry -> entry.movedBy(amount));
    total += amount;
  }

  @Override
  void remove(long index) {
    head.remove((int) index);
  }

  @Override
  Entries toEdit(long index) {
    return this;
  }

  @Override
  boolean unfold(long index) {
    Entry entry = head.get((int) index);
    if (entry.fold == 0) {
      return false;
    }
    long earlier = index > 0 ? expiry(index - 1) : 0;
    long after = before(index + 1);
    List<Entry> parts = (entry.fold & SLICE) > 0 ? readSlice(entry, after) : readPage(entry);
    if (parts.isEmpty()) {
      // Its page has expired, and so has every hit in it.
      parts.add(new Entry(entry.expiry, entry.before, 0));
    } else if (parts.get(0).before != entry.before) {
      parts.add(0, new Entry(earlier + 1, entry.before, 0));
    }
    check(parts, earlier, after, entry.height() - 1);
    DamagedValueException.unless(parts.get(parts.size() - 1).expiry == entry.expiry, key);
    head.remove((int) index);
    head.addAll((int) index, parts);
    return true;
  }

  private List<Entry> readPage(Entry entry) {
    byte[] value = partition.get(pageKey(-entry.place()));
    if (value == null) {
      return new ArrayList<>();
    }
    DamagedValueException.unless(Format.is(value, Format.FOLDED_PAGE), key);
    spare.add(entry.place());
    List<Entry> parts = readEntries(ByteBuffer.wrap(value).position(1));
    parts.replaceAll(part -> part.movedBy(entry.before));
    return parts;
  }

  /** Leaves out the oldest parts if their pages have expired. */
  private List<Entry> readSlice(Entry entry, long after) {
    List<Entry> parts = new ArrayList<>();
    int height = entry.height() - 1;
    long end = Math.min(entry.place() + span(entry.height()), slicesEnd);
    if (old.storedExpiry(end) == 0) {
      return parts;
    }
    long shift = after - old.storedBefore(end);
    while (end > entry.place() && old.storedExpiry(end - 1) > 0) {
      long start = end - 1 - (end - 1 - entry.place()) % span(height);
      boolean isWhole = old.storedExpiry(start) > 0;
      long before = isWhole ? old.storedBefore(start) + shift : entry.before;
      long fold = height > 0 ? start << 8 | SLICE | height : 0;
      parts.add(0, new Entry(old.storedExpiry(end - 1), before, fold));
      end = isWhole ? start : entry.place();
    }
    return parts;
  }

  private List<Entry> readEntries(ByteBuffer in) {
    DamagedValueException.unless(in.hasRemaining() && in.remaining() % ENTRY_SIZE == 0, key);
    List<Entry> entries = new ArrayList<>();
    while (in.hasRemaining()) {
      entries.add(new Entry(in.getLong(), in.getLong(), in.getLong()));
    }
    return entries;
  }

  /** Entries must rise, by sums that a ledger can hold, to the one that follows them. */
  private void check(List<Entry> entries, long earlier, long after, int highest) {
    long counted = Machine.MAX_USED + 1;
    for (Entry entry : entries) {
      long fromHere = after - entry.before;
      DamagedValueException.unless(
          earlier < entry.expiry && entry.expiry <= U56.MAX
              && 0 < fromHere && fromHere < counted
              && entry.height() <= highest && (entry.height() > 0 || entry.fold == 0),
          key);
      earlier = entry.expiry;
      counted = fromHere;
    }
  }

  @Override
  byte[] write(Changes changes, long time) {
    byte[] value = isShort() ? unfolded().write(changes, time) : writeFolded(changes, time);
    spare.forEach(page -> changes.remove(pageKey(-page)));
    return value;
  }

  private boolean isShort() {
    return head.stream().mapToLong(entry -> span(entry.height())).sum() <= FAR / 2;
  }

  private Entries unfolded() {
    Entries paged = new PagedEntries(key, partition);
    for (int index = 0; index < head.size(); index++) {
      unfold(index);
      paged.insert(index, expiry(index));
      paged.add(index, before(index + 1) - before(index));
    }
    return paged;
  }

  private byte[] writeFolded(Changes changes, long time) {
    old.writeChangedPages(changes);
    for (int height = 0; foldRuns(changes, height); ) {
      height++;
    }
    ByteBuffer out = ByteBuffer.allocate(1 + Long.BYTES + HEADER_SIZE + head.size() * ENTRY_SIZE);
    out.put(Format.FOLDED_LEDGER).putLong(time).putLong(slicesEnd).putLong(lastPage).putLong(total);
    return put(out, head, 0);
  }

  private static byte[] put(ByteBuffer out, List<Entry> entries, long origin) {
    for (Entry entry : entries) {
      out.putLong(entry.expiry).putLong(entry.before - origin).putLong(entry.fold);
    }
    return out.array();
  }

  /**
   * Folds the runs of one height, and returns whether any are higher. A run between higher entries
   * goes whole, and any other in full pages, so heights rise to one peak and few entries have each.
   * The first and last entries stay, since every decision reads them.
   */
  private boolean foldRuns(Changes changes, int height) {
    List<Entry> kept = new ArrayList<>(head.subList(0, 1));
    for (int from = 1; from < head.size(); ) {
      int end = from;
      while (end < head.size() - 1 && head.get(end).height() == height) {
        end++;
      }
      boolean rises = head.get(end).height() > height;
      boolean isValley = rises && head.get(from - 1).height() > height;
      int pages = (end - from + (isValley ? WIDTH - 1 : 0)) / WIDTH;
      int start = rises && !isValley ? end - pages * WIDTH : from;
      kept.addAll(head.subList(from, start));
      for (; pages > 0; pages--) {
        int length = Math.min((end - start) / pages, WIDTH);
        kept.add(putAway(changes, head.subList(start, start + length), height + 1));
        start += length;
      }
      from = end + 1;
      kept.addAll(head.subList(start, from));
    }
    head = kept;
    return head.stream().anyMatch(entry -> entry.height() > height);
  }

  private Entry putAway(Changes changes, List<Entry> run, int height) {
    long page = spare.isEmpty() ? ++lastPage : spare.remove();
    long before = run.get(0).before;
    long expiry = run.get(run.size() - 1).expiry;
    ByteBuffer out = ByteBuffer.allocate(1 + run.size() * ENTRY_SIZE).put(Format.FOLDED_PAGE);
    changes.put(pageKey(-page), put(out, run, before), expiry);
    return new Entry(expiry, before, page << 8 | height);
  }
}
