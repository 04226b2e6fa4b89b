package io.spillgate.hazelcast;

import java.nio.ByteBuffer;

/** The state of the three window algorithms: hits, in order of expiry. */
final class Ledger extends Machine {
  private static final int HEADER_SIZE = 1 + Long.BYTES;

  private final Entries entries;

  /** The expiry of the latest charge in this call, which is its receipt. */
  long receipt;

  /** A null value is a key with no usage. */
  Ledger(byte[] key, byte[] value, long now, Partition partition) {
    super(key, now);
    entries = new Entries(key, partition);
    if (value != null) {
      DamagedValueException.unless(
          Format.is(value, Format.LEDGER) && value.length > HEADER_SIZE, key);
      ByteBuffer in = ByteBuffer.wrap(value).position(1);
      time = in.getLong();
      entries.read(in);
      DamagedValueException.unless(0 <= time && time <= U56.MAX, key);
    }
  }

  @Override
  void write(Changes changes, long until) {
    entries.writePages(changes);
    ByteBuffer out = ByteBuffer.allocate(HEADER_SIZE + entries.headSize());
    entries.writeHead(out.put(Format.LEDGER).putLong(time));
    changes.put(key, out.array(), until);
  }

  @Override
  void clear() {
    entries.clear();
  }

  @Override
  long used(Ask ask, long at) {
    return entries.countFrom(firstLive(at));
  }

  @Override
  long waitFor(Ask ask, long at, long units) {
    long live = firstLive(at);
    long firstToStay = entries.find(live, index -> entries.countFrom(index) <= units);
    return firstToStay == live ? 0 : entries.expiry(firstToStay - 1) - at;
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
    long index = firstExpiringFrom(expiry);
    if (index == entries.end() || !shareEntry(ask, expiry, entries.expiry(index))) {
      if (index > entries.first() && shareEntry(ask, entries.expiry(index - 1), expiry)) {
        entries.setExpiry(--index, expiry);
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
    for (long left = ask.cost(); left > 0 && firstLive(at) < entries.end(); ) {
      left -= entries.take(entries.end() - 1, left);
    }
  }

  @Override
  void refund(Ask ask, long at, boolean onlyLast) {
    long index = firstExpiringFrom(ask.receiptTime());
    boolean stillCounts =
        index < entries.end()
            && entries.expiry(index) > at
            && shareEntry(ask, ask.receiptTime(), entries.expiry(index));
    if (stillCounts && (!onlyLast || keepsOrder(ask, at, index))) {
      entries.take(index, ask.cost());
    }
  }

  /** Others may have booked the same turn. The limit must then stay full until that turn. */
  private boolean keepsOrder(Ask ask, long at, long index) {
    long fullUntil = at + waitFor(ask, at, Math.max(ask.capacity() + ask.cost() - 1, 0));
    boolean isAlone = entries.countFrom(index) <= ask.cost();
    return index + 1 == entries.end()
        && (isAlone || ask.expiry(fullUntil) >= entries.expiry(index));
  }

  private long firstLive(long at) {
    return firstExpiringFrom(at + 1);
  }

  private long firstExpiringFrom(long expiry) {
    return entries.find(entries.first(), index -> entries.expiry(index) >= expiry);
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
