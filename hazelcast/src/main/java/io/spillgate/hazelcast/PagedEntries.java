package io.spillgate.hazelcast;

import java.nio.ByteBuffer;
import java.util.Arrays;
import java.util.HashMap;
import java.util.Map;

/**
 * The entries of a ledger that is edited only near its end, as most are.
 *
 * <p>The newest are in the ledger's own value, its head. Older ones are in full pages, each a map
 * entry that expires with its last hit. So a decision reads, writes and backs up a few kilobytes,
 * however long the log is.
 *
 * <p>An entry is two longs: its expiry, and the wrapping sum of all counts before it.
 */
final class PagedEntries extends Entries {
  /** More than a sliding counter needs by default. It is part of the stored format. */
  private static final int PAGE = 64;

  private static final int ENTRY_SIZE = 2 * Long.BYTES;
  private static final int HEADER_SIZE = 3 * Long.BYTES;

  /** Its longs are null once it has expired. */
  private static final class Page {
    long[] longs;
    boolean isChanged;
  }

  private final Map<Long, Page> pages = new HashMap<>();

  private long first;
  private long end;

  /** The number of the head's first entry: a multiple of the page size. */
  private long headStart;

  private long[] head = {};

  /** The head's first entry as it was stored, which every stored page must come before. */
  private long headExpiry;

  private long headBefore;

  PagedEntries(byte[] key, Partition partition) {
    super(key, partition);
  }

  @Override
  long first() {
    return first;
  }

  @Override
  long end() {
    return end;
  }

  /** 0 if the entry's page has expired. */
  @Override
  long expiry(long index) {
    long[] longs = index >= headStart ? head : page(index).longs;
    return longs == null ? 0 : longs[offset(index)];
  }

  @Override
  void dropBefore(long index) {
    first = index;
  }

  @Override
  void setExpiry(long index, long expiry) {
    set(index, expiry, before(index));
  }

  @Override
  void insert(long index, long expiry) {
    final long before = before(index);
    if (offset(end) == head.length) {
      head = Arrays.copyOf(head, 2 * head.length + 2);
    }
    for (long to = end++; to > index; to--) {
      set(to, expiry(to - 1), before(to - 1));
    }
    set(index, expiry, before);
  }

  @Override
  void add(long index, long amount) {
    for (long later = index + 1; later < end; later++) {
      set(later, expiry(later), before(later) + amount);
    }
    total += amount;
  }

  @Override
  void remove(long index) {
    for (long to = index; to < end - 1; to++) {
      set(to, expiry(to + 1), before(to + 1));
    }
    set(end - 1, expiry(end - 1), total);
    dropFrom(end - 1);
  }

  @Override
  void dropFrom(long index) {
    total = before(index);
    end = index;
    if (end > headStart) {
      return;
    }
    // The head is never empty, so the last page takes its place.
    long[] last = first < end ? page(end - 1).longs : null;
    headStart = last == null ? 0 : (end - 1) / PAGE * PAGE;
    pages.keySet().removeIf(number -> number >= headStart / PAGE);
    if (last == null) {
      first = end = total = 0;
    } else {
      head = last;
    }
  }

  @Override
  boolean unfold(long index) {
    return false;
  }

  @Override
  Entries toEdit(long index) {
    return headStart - index > FAR ? new FoldedEntries(this, headStart - 1) : this;
  }

  /** For an entry in a page, whatever the head is now. 0 if the page has expired. */
  long storedExpiry(long index) {
    long[] longs = page(index).longs;
    return longs == null ? 0 : longs[2 * (int) (index % PAGE)];
  }

  long storedBefore(long index) {
    return page(index).longs[2 * (int) (index % PAGE) + 1];
  }

  @Override
  long before(long index) {
    return index == end ? total : longs(index)[offset(index) + 1];
  }

  private void set(long index, long expiry, long before) {
    long[] longs = longs(index);
    longs[offset(index)] = expiry;
    longs[offset(index) + 1] = before;
    if (index < headStart) {
      page(index).isChanged = true;
    }
  }

  private int offset(long index) {
    return 2 * (int) (index >= headStart ? index - headStart : index % PAGE);
  }

  /** For an entry that still counts, whose page must therefore be there. */
  private long[] longs(long index) {
    long[] longs = index >= headStart ? head : page(index).longs;
    DamagedValueException.unless(longs != null, key);
    return longs;
  }

  private Page page(long index) {
    return pages.computeIfAbsent(index / PAGE, this::readPage);
  }

  private Page readPage(long number) {
    Page page = new Page();
    byte[] value = partition.get(pageKey(number));
    if (value != null) {
      DamagedValueException.unless(
          Format.is(value, Format.LEDGER_PAGE) && value.length == 1 + PAGE * ENTRY_SIZE, key);
      page.longs = readLongs(ByteBuffer.wrap(value).position(1));
      // A folded ledger has no such head, and checks what it takes from its old pages.
      if (headExpiry > 0) {
        checkOrder(page.longs, Math.max(first - number * PAGE, 0), headExpiry, headBefore);
      }
    }
    return page;
  }

  void read(ByteBuffer in) {
    int size = in.remaining() - HEADER_SIZE;
    DamagedValueException.unless(size > 0 && size % ENTRY_SIZE == 0, key);
    first = in.getLong();
    headStart = in.getLong();
    total = in.getLong();
    head = readLongs(in);
    end = headStart + head.length / 2;
    DamagedValueException.unless(
        0 <= first && first <= headStart && headStart <= U56.MAX && headStart % PAGE == 0, key);
    checkOrder(head, 0, U56.MAX, total);
    headExpiry = head[0];
    headBefore = head[1];
  }

  private static long[] readLongs(ByteBuffer in) {
    long[] longs = new long[in.remaining() / Long.BYTES];
    for (int i = 0; i < longs.length; i++) {
      longs[i] = in.getLong();
    }
    return longs;
  }

  /** Entries must rise, by sums that a ledger can hold, to the one that follows them. */
  private void checkOrder(long[] longs, long skip, long nextExpiry, long nextBefore) {
    long counted = 0;
    for (int i = longs.length - 2; i >= 2 * skip; i -= 2) {
      long fromHere = nextBefore - longs[i + 1];
      DamagedValueException.unless(
          0 < longs[i] && longs[i] < nextExpiry
              && counted < fromHere && fromHere <= Machine.MAX_USED,
          key);
      nextExpiry = longs[i];
      counted = fromHere;
    }
  }

  /** Writes the pages that changed, and moves what the head has no room for to new ones. */
  private void writePages(Changes changes) {
    int from = 0;
    if (first >= headStart) {
      // No page is in use, so the numbers start again, and a short ledger never needs one.
      from = offset(first);
      end -= first;
      first = headStart = 0;
    } else {
      writeChangedPages(changes);
    }
    for (; end - headStart > PAGE; headStart += PAGE, from += 2 * PAGE) {
      writePage(changes, headStart / PAGE, head, from);
    }
    if (from > 0) {
      head = Arrays.copyOfRange(head, from, from + offset(end));
    }
  }

  void writeChangedPages(Changes changes) {
    pages.forEach(
        (number, page) -> {
          if (page.isChanged) {
            writePage(changes, number, page.longs, 0);
          }
        });
  }

  private void writePage(Changes changes, long number, long[] longs, int from) {
    ByteBuffer out = ByteBuffer.allocate(1 + PAGE * ENTRY_SIZE).put(Format.LEDGER_PAGE);
    out.asLongBuffer().put(longs, from, 2 * PAGE);
    changes.put(pageKey(number), out.array(), longs[from + 2 * (PAGE - 1)]);
  }

  @Override
  byte[] write(Changes changes, long time) {
    writePages(changes);
    ByteBuffer out = ByteBuffer.allocate(1 + Long.BYTES + HEADER_SIZE + offset(end) * Long.BYTES);
    out.put(Format.LEDGER).putLong(time).putLong(first).putLong(headStart).putLong(total);
    for (int i = 0; i < offset(end); i++) {
      out.putLong(head[i]);
    }
    return out.array();
  }
}
