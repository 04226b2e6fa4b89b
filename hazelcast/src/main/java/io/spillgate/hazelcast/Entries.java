package io.spillgate.hazelcast;

import java.nio.ByteBuffer;
import java.util.function.LongPredicate;

/**
 * A ledger's entries, numbered from {@link #first} to before {@link #end}. Each has an expiry, and
 * the wrapping sum of all counts before it.
 */
abstract sealed class Entries permits PagedEntries, FoldedEntries {
  /** An edit rewrites up to this many newer entries. A ledger that needs more is folded. */
  static final int FAR = 512;

  protected final byte[] key;
  protected final Partition partition;

  /** The sum of all counts. */
  protected long total;

  Entries(byte[] key, Partition partition) {
    this.key = key;
    this.partition = partition;
  }

  abstract long first();

  abstract long end();

  abstract long expiry(long index);

  /** The sum of the counts before this entry, which may be the end. */
  abstract long before(long index);

  abstract void dropBefore(long index);

  abstract void dropFrom(long index);

  abstract void setExpiry(long index, long expiry);

  /** Inserts an entry with a count of 0. */
  abstract void insert(long index, long expiry);

  abstract void add(long index, long amount);

  /** Removes an entry whose count is 0. */
  abstract void remove(long index);

  /** If the entry stands for several, puts those in its place and returns true. */
  abstract boolean unfold(long index);

  /** The same entries in a form in which this one is cheap to edit. Numbers may differ there. */
  abstract Entries toEdit(long index);

  /** Writes any pages that changed, and returns the ledger's own value. */
  abstract byte[] write(Changes changes, long time);

  /** The sum of the counts from this entry on. */
  final long countFrom(long index) {
    return total - before(index);
  }

  /** The first entry from {@code low} on that passes a test which all later ones pass too. */
  final long find(long low, LongPredicate passes) {
    // The answer is nearly always at the very end or close to the front, so try those first.
    long high = end();
    for (long near = high - 2; high > near; high--) {
      if (high == low || !passes.test(high - 1)) {
        return high;
      }
    }
    for (long stride = 0; low < high; ) {
      long middle = low + Math.min(stride, (high - low) / 2);
      if (passes.test(middle)) {
        high = middle;
      } else {
        low = middle + 1;
        stride = 2 * stride + 1;
      }
    }
    return low;
  }

  /** Takes up to {@code most} out of one entry. */
  final void take(long index, long most) {
    long count = before(index + 1) - before(index);
    DamagedValueException.unless(count > 0, key);
    add(index, -Math.min(count, most));
    if (count <= most) {
      remove(index);
    }
  }

  final byte[] pageKey(long number) {
    return ByteBuffer.allocate(key.length + Long.BYTES).put(key).putLong(number).array();
  }
}
