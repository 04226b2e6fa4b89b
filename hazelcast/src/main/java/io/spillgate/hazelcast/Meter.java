package io.spillgate.hazelcast;

import java.nio.ByteBuffer;

/** The state of both buckets: a level that drains. */
final class Meter extends Machine {
  private static final int SIZE = 1 + 3 * U56.BYTES;
  static final int SIZE_WITH_HELD_UNITS = SIZE + 2 * U56.BYTES;
  private static final long LONGEST_PERIOD = 1L << 45;

  /** As of {@link #time}. */
  private Level level = Level.ZERO;

  /** Units that count now, but join the level, and start to drain, only at {@link #release}. */
  private long held;

  private long release;

  /** A null value is a key with no usage. */
  Meter(byte[] key, byte[] value, long now) {
    super(key, now);
    if (value == null) {
      return;
    }
    boolean holds = Format.is(value, Format.METER_WITH_HELD_UNITS);
    DamagedValueException.unless(
        holds
            ? value.length == SIZE_WITH_HELD_UNITS
            : value.length == SIZE && Format.is(value, Format.METER),
        key);
    ByteBuffer in = ByteBuffer.wrap(value).position(1);
    time = U56.get(in);
    level = new Level(U56.get(in), U56.get(in));
    held = holds ? U56.get(in) : 0;
    release = holds ? U56.get(in) : time;
    DamagedValueException.unless(
        level.whole() + held <= HORIZON
            && level.fraction() <= LONGEST_PERIOD
            && time <= release
            && release <= U56.MAX,
        key);
  }

  @Override
  void write(Changes changes, long until) {
    ByteBuffer out = ByteBuffer.allocate(held > 0 ? SIZE_WITH_HELD_UNITS : SIZE);
    out.put(held > 0 ? Format.METER_WITH_HELD_UNITS : Format.METER);
    U56.put(out, time, level.whole(), level.fraction());
    if (held > 0) {
      U56.put(out, held, release);
    }
    changes.put(key, out.array(), until);
  }

  @Override
  void clear() {
    level = Level.ZERO;
    held = 0;
  }

  @Override
  long used(Ask ask, long at) {
    return levelAt(ask, at).roundedUp() + heldAt(at);
  }

  @Override
  long waitFor(Ask ask, long at, long units) {
    Level target = Level.of(units);
    long stillHeld = heldAt(at);
    if (stillHeld <= units) {
      return timeToDrain(ask, at, levelAt(ask, at).plus(stillHeld).minus(target, ask.period()));
    }
    // Some of the held units must drain too, which cannot start before their release.
    Level excess = levelAt(ask, release).minus(target, ask.period());
    return Math.min(release - at + timeToDrain(ask, release, excess), HORIZON);
  }

  @Override
  void add(Ask ask, long at, long lead, long cost) {
    advance(ask, at);
    long go = at + lead;
    Level untilThen = drained(ask, at, go);
    if (level.isBelow(untilThen)) {
      // The turn is so far ahead that the level would run dry before it.
      if (ask.isLeaky()) {
        if (lead > waitFor(ask, at, 0)) {
          level = untilThen.min(Level.of(MAX_USED - cost));
        }
      } else if (lead <= waitFor(ask, at, Math.max(ask.capacity() - cost, 0))) {
        level = levelAt(ask, go).plus(untilThen, ask.period());
        held = heldAt(go);
      } else {
        release = held > 0 ? Math.max(release, go) : go;
        held += cost;
        return;
      }
    }
    level = level.plus(cost);
  }

  @Override
  void refundNewest(Ask ask, long at) {
    advance(ask, at);
    long fromHeld = Math.min(ask.cost(), held);
    held -= fromHeld;
    level = level.minus(Level.of(ask.cost() - fromHeld), ask.period());
  }

  @Override
  void refund(Ask ask, long at, boolean onlyLast) {
    advance(ask, at);
    if (ask.receiptTime() > at) {
      if (ask.receiptTime() == release) {
        held = Math.max(held - ask.cost(), 0);
      }
      return;
    }
    Level left = drain(ask, ask.receiptLevel(), ask.receiptTime(), at);
    if (!onlyLast || left.equals(level)) {
      level = level.minus(left.min(Level.of(ask.cost())), ask.period());
    }
  }

  private void advance(Ask ask, long to) {
    level = levelAt(ask, to);
    held = heldAt(to);
    time = to;
  }

  private long heldAt(long at) {
    return release <= at ? 0 : held;
  }

  private Level levelAt(Ask ask, long at) {
    if (held == heldAt(at)) {
      return drain(ask, level, time, at);
    }
    return drain(ask, drain(ask, level, time, release).plus(held), release, at);
  }

  private static Level drain(Ask ask, Level level, long from, long to) {
    return level.roundedUp() == 0 ? level : level.minus(drained(ask, from, to), ask.period());
  }

  private static Level drained(Ask ask, long from, long to) {
    long elapsed = tickStart(ask, to) - tickStart(ask, from);
    return elapsed == 0 ? Level.ZERO : Level.divide(elapsed, ask.drainRate(), 0, ask.period());
  }

  private static long timeToDrain(Ask ask, long from, Level amount) {
    if (amount.roundedUp() == 0) {
      return 0;
    }
    Level exact = Level.divide(amount.whole(), ask.period(), amount.fraction(), ask.drainRate());
    long wait = Math.min(exact.roundedUp(), HORIZON);
    if (ask.algorithm() == Ask.Algorithm.TOKEN_BUCKET_BY_INTERVAL) {
      wait += Math.floorMod(-wait, ask.period()) - from % ask.period();
    }
    return Math.min(wait, HORIZON);
  }

  /** Interval refill is continuous refill on a clock that ticks once a period. */
  private static long tickStart(Ask ask, long time) {
    boolean ticks = ask.algorithm() == Ask.Algorithm.TOKEN_BUCKET_BY_INTERVAL;
    return ticks ? time - time % ask.period() : time;
  }
}
