package io.spillgate.hazelcast;

import java.nio.ByteBuffer;
import java.util.ArrayList;
import java.util.List;

/** The marks of a token bucket's open estimates. The methods take the limit's period. */
final class Marks {
  private static final int MOST = 1024;
  private static final long MOST_OPEN = 0xffffffffL;
  private static final int MARK_SIZE = 3 * U56.BYTES + Integer.BYTES;
  private static final int HEADER_SIZE = 2 + 2 * U56.BYTES;

  private record Mark(long time, Level layer, long open) {
    Mark with(Level otherLayer, long moreOpen) {
      return new Mark(time, otherLayer, Math.min(open + moreOpen, MOST_OPEN));
    }
  }

  private final List<Mark> list = new ArrayList<>();

  /** The highest mark, of those whose units have joined the level. */
  private Level top = Level.ZERO;

  /** Reads a meter with marks, and returns the value of the meter alone. */
  byte[] read(byte[] key, byte[] value) {
    DamagedValueException.unless(value.length > HEADER_SIZE, key);
    ByteBuffer in = ByteBuffer.wrap(value).position(1);
    top = new Level(U56.get(in), U56.get(in));
    byte[] meter = new byte[in.get() & 0xff];
    int size = in.remaining() - meter.length;
    DamagedValueException.unless(top.whole() <= Machine.HORIZON, key);
    DamagedValueException.unless(size > 0 && size % MARK_SIZE == 0, key);
    in.get(meter);
    while (in.hasRemaining()) {
      long time = U56.get(in);
      list.add(new Mark(time, new Level(U56.get(in), U56.get(in)), in.getInt() & MOST_OPEN));
    }
    return meter;
  }

  /** The value of a meter with these marks. */
  byte[] around(byte[] meter) {
    if (list.isEmpty()) {
      return meter;
    }
    ByteBuffer out = ByteBuffer.allocate(HEADER_SIZE + meter.length + list.size() * MARK_SIZE);
    U56.put(out.put(Format.METER_WITH_MARKS), top.whole(), top.fraction());
    out.put((byte) meter.length).put(meter);
    for (Mark mark : list) {
      U56.put(out, mark.time, mark.layer.whole(), mark.layer.fraction());
      out.putInt((int) mark.open);
    }
    return out.array();
  }

  void lower(Level level, long at, long period) {
    take(countUntil(at), top.minus(level, period), period);
  }

  /** Counts in the marks whose units joined the level after {@code from}, up to {@code until}. */
  void join(long from, long until, Level level, long period) {
    for (int index = countUntil(from), end = countUntil(until); index < end; index++) {
      Level layer = list.get(index).layer.min(level.minus(top, period));
      list.set(index, list.get(index).with(layer, 0));
      top = top.plus(layer, period);
    }
  }

  /** Notes a charge that has joined, or will join, the level at {@code time}. */
  void noteCharge(Ask ask, long time, long at, Level level) {
    int count = countUntil(time);
    if (count == 0 || list.get(count - 1).time < time) {
      if (ask.estimates() == 0) {
        return;
      }
      if (list.size() >= MOST) {
        int index = 1 + (int) (time % (MOST - 1));
        addOpen(index - 1, list.get(index).open);
        remove(index, at, ask.period());
        count = countUntil(time);
      }
      list.add(count++, new Mark(time, Level.ZERO, 0));
    }
    Level layer = list.get(count - 1).layer;
    if (time == at) {
      layer = layer.plus(level.minus(top, ask.period()), ask.period());
      top = level;
    } else if (ask.estimates() > 0) {
      layer = layer.plus(ask.cost()).min(Level.of(Machine.MAX_USED));
    }
    list.set(count - 1, list.get(count - 1).with(layer, ask.estimates()));
  }

  /**
   * Takes a refund out of the layers, and returns it. It is at least what the meter has {@code
   * given}. {@code left} is what has not drained of the ask's cost since its charge.
   */
  Level giveBack(Ask ask, Level given, Level left, long at) {
    long period = ask.period();
    boolean cancels = ask.op() == Ask.Op.CANCEL;
    boolean settles = !cancels && ask.estimates() > 0;
    long below = ask.receiptTime() - (settles ? 0 : 1);
    Level wanted = cancels ? given.minus(left, period) : Level.of(settles ? ask.cost() : 0);
    Level taken = take(countUntil(below), wanted, period);
    int count = countUntil(below) + 1;
    for (; taken.isBelow(given) && count <= countUntil(at); count = 1) {
      taken = taken.plus(take(count, given.minus(taken, period), period), period);
    }
    return taken.isBelow(given) ? given : taken;
  }

  void close(long time, long at, long period) {
    int index = countUntil(time) - 1;
    if (index >= 0 && addOpen(index, -1) <= 0) {
      remove(index, at, period);
    }
  }

  private long addOpen(int index, long more) {
    list.set(index, list.get(index).with(list.get(index).layer, more));
    return list.get(index).open;
  }

  private void remove(int index, long at, long period) {
    Mark mark = list.remove(index);
    if (index < countUntil(at)) {
      Mark next = list.get(index);
      list.set(index, next.with(next.layer.plus(mark.layer, period), 0));
    } else if (mark.time <= at) {
      top = top.minus(mark.layer, period);
    }
  }

  /** Takes up to {@code most} from the first layers, the highest first, and returns how much. */
  private Level take(int count, Level most, long period) {
    Level lacking = most;
    int kept = count;
    for (long open = 0; most.roundedUp() > 0 && kept > 0; kept--) {
      Mark mark = list.get(kept - 1);
      if (lacking.isBelow(mark.layer)) {
        list.set(kept - 1, mark.with(mark.layer.minus(lacking, period), open));
        lacking = Level.ZERO;
        break;
      }
      lacking = lacking.minus(mark.layer, period);
      open += mark.open;
    }
    list.subList(kept, count).clear();
    Level taken = most.minus(lacking, period);
    top = top.minus(taken, period);
    return taken;
  }

  private int countUntil(long time) {
    int low = 0;
    for (int high = list.size(); low < high; ) {
      int middle = (low + high) / 2;
      if (list.get(middle).time <= time) {
        low = middle + 1;
      } else {
        high = middle;
      }
    }
    return low;
  }
}
