package io.spillgate.hazelcast;

import java.nio.ByteBuffer;

/** The state of the three window algorithms: hits, in order of expiry. */
final class Ledger extends Machine {
  private static final int HEADER_SIZE = 1 + Long.BYTES;

  private Entries entries;

  /** The expiry of the latest charge in this call, which is its receipt. */
  long receipt;

  /** A null value is a key with no usage. */
  Ledger(byte[] key, byte[] value, long now, Partition partition) {
    super(key, now);
    entries = new PagedEntries(key, partition);
    if (value != null) {
      DamagedValueException.unless(value.length > HEADER_SIZE, key);
      ByteBuffer in = ByteBuffer.wrap(value).position(1);
      time = in.getLong();
      DamagedValueException.unless(0 <= time && time <= U56.MAX, key);
      if (Format.is(value, Format.LEDGER) && entries instanceof PagedEntries paged) {
        paged.read(in);
      } else {
        DamagedValueException.unless(Format.is(value, Format.FOLDED_LEDGER), key);
        entries = new FoldedEntries(key, partition, in);
      }
    }
  }

  @Override
  void write(Changes changes, long until) {
    changes.put(key, entries.write(changes, time), until);
  }

  @Override
  void clear() {
    entries = new PagedEntries(key, entries.partition);
  }

  @Override
  long used(Ask ask, long at) {
    return entries.countFrom(firstLive(at));
  }

  @Override
  long waitFor(Ask ask, long at, long units) {
    long live = firstLive(at);
    long last = lastToGo(live, units);
    return last < live ? 0 : entries.expiry(last) - at;
  }

  /** The entry whose expiry leaves no more than {@code units}, or the one before {@code live}. */
  private long lastToGo(long live, long units) {
    long last;
    do {
      last = entries.find(live, index -> entries.countFrom(index) <= units) - 1;
    } while (last >= live && entries.unfold(last));
    return last;
  }

  @Override
  void add(Ask ask, long at, long lead, long cost) {
    addExpiring(ask, at, ask.expiry(at + lead), cost);
  }

  @Override
  void backdate(Ask ask, long at, long cost) {
    if (cost > 0 && ask.receiptTime() > at) {
      addExpiring(ask, at, ask.receiptTime(), cost);
    }
  }

  private void addExpiring(Ask ask, long at, long expiry, long cost) {
    entries.dropBefore(firstLive(at));
    time = at;
    long index = findToEdit(expiry);
    if (index == entries.end() || !shareEntry(ask, expiry, entries.expiry(index))) {
      if (index > entries.first() && shareEntry(ask, entries.expiry(index - 1), expiry)) {
        index = firstExpiringFrom(entries.expiry(index - 1));
        entries.setExpiry(index, expiry);
      } else {
        entries.insert(index, expiry);
      }
    }
    entries.add(index, cost);
    receipt = expiry;
  }

  @Override
  void pauseAt(Ask ask, long at) {
    if (waitFor(ask, at, 0) < ask.leastDelay()) {
      clear();
      add(ask, at, Math.max(ask.leastDelay() - ask.period(), 0), ask.capacity());
    }
  }

  @Override
  void refundNewest(Ask ask, long at) {
    long cost = Math.min(ask.cost(), used(ask, at));
    if (cost > 0) {
      long index = lastToGo(firstLive(at), cost - 1);
      cost -= entries.countFrom(index + 1);
      entries.dropFrom(index + 1);
      entries.take(index, cost);
    }
  }

  @Override
  void refund(Ask ask, long at, boolean onlyLast) {
    long index = firstExpiringFrom(ask.receiptTime());
    boolean stillCounts =
        index < entries.end()
            && entries.expiry(index) > at
            && shareEntry(ask, ask.receiptTime(), entries.expiry(index));
    if (stillCounts && (!onlyLast || index + 1 == entries.end() && keepsOrder(ask, at))) {
      index = findToEdit(ask.receiptTime());
      entries.take(index, ask.cost());
    }
  }

  /** Others may have booked the last turn. The limit must then stay full until that turn. */
  private boolean keepsOrder(Ask ask, long at) {
    long fullUntil = at + waitFor(ask, at, Math.max(ask.capacity() + ask.cost() - 1, 0));
    long last = entries.end() - 1;
    return entries.countFrom(last) <= ask.cost() || ask.expiry(fullUntil) >= entries.expiry(last);
  }

  private long firstLive(long at) {
    return firstExpiringFrom(at + 1);
  }

  private long firstExpiringFrom(long expiry) {
    long found;
    do {
      found = entries.find(entries.first(), index -> entries.expiry(index) >= expiry);
    } while (found < entries.end() && entries.unfold(found));
    return found;
  }

  private long findToEdit(long expiry) {
    long index = firstExpiringFrom(expiry);
    Entries before = entries;
    entries = entries.toEdit(index);
    return entries == before ? index : firstExpiringFrom(expiry);
  }

  /** Whether hits with these two expiries are kept as one entry. */
  private static boolean shareEntry(Ask ask, long earlier, long later) {
    if (ask.algorithm() != Ask.Algorithm.SLIDING_COUNTER) {
      return earlier == later;
    }
    // Slots are counted in steps of 1/slots of a microsecond, in which each is one period long.
    long intoSlot = later % ask.period() * ask.slots() % ask.period();
    return later - earlier <= intoSlot / ask.slots();
  }
}
