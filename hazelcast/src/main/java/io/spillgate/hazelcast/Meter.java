package io.spillgate.hazelcast;

import java.nio.ByteBuffer;

/** The state of both buckets: a level that drains. */
final class Meter extends Machine {
  private static final int SIZE = 1 + 3 * U56.BYTES;
  private static final int RELEASE_SIZE = 2 * U56.BYTES;
  static final int LARGEST_SIZE = SIZE + 2 * RELEASE_SIZE;
  private static final long LONGEST_PERIOD = 1L << 45;

  /** As of {@link #time}. */
  private Level level = Level.ZERO;

  /** Units that count now, but join the level, and start to drain, only at {@link #release}. */
  private long held;

  private long release;

  /** Those of the held units that wait for {@link #laterRelease} instead. */
  private long later;

  private long laterRelease;

  /** Null until there are any. */
  private Marks marks;

  /** A null value is a key with no usage. */
  Meter(byte[] key, byte[] stored, long now) {
    super(key, now);
    if (stored == null) {
      return;
    }
    marks = Format.is(stored, Format.METER_WITH_MARKS) ? new Marks() : null;
    byte[] value = marks == null ? stored : marks.read(key, stored);
    boolean holdsLater = Format.is(value, Format.METER_WITH_TWO_RELEASES);
    boolean holds = holdsLater || Format.is(value, Format.METER_WITH_HELD_UNITS);
    DamagedValueException.unless(
        (holds || Format.is(value, Format.METER)) && value.length == size(holds, holdsLater), key);
    ByteBuffer in = ByteBuffer.wrap(value).position(1);
    time = U56.get(in);
    level = new Level(U56.get(in), U56.get(in));
    held = holds ? U56.get(in) : 0;
    release = holds ? U56.get(in) : time;
    later = holdsLater ? U56.get(in) : 0;
    laterRelease = holdsLater ? U56.get(in) : release;
    DamagedValueException.unless(
        level.whole() + held <= HORIZON
            && level.fraction() <= LONGEST_PERIOD
            && time <= release
            && later <= held
            && release <= laterRelease
            && laterRelease <= U56.MAX,
        key);
  }

  private static int size(boolean holds, boolean holdsLater) {
    return SIZE + (holds ? RELEASE_SIZE : 0) + (holdsLater ? RELEASE_SIZE : 0);
  }

  @Override
  void write(Changes changes, long until) {
    changes.put(key, marks == null ? value() : marks.around(value()), until);
  }

  /** Without the marks. */
  byte[] value() {
    ByteBuffer out = ByteBuffer.allocate(size(held > 0, later > 0));
    byte holding = later > 0 ? Format.METER_WITH_TWO_RELEASES : Format.METER_WITH_HELD_UNITS;
    out.put(held > 0 ? holding : Format.METER);
    U56.put(out, time, level.whole(), level.fraction());
    if (held > 0) {
      U56.put(out, held, release);
    }
    if (later > 0) {
      U56.put(out, later, laterRelease);
    }
    return out.array();
  }

  @Override
  void clear() {
    level = Level.ZERO;
    held = 0;
    later = 0;
    marks = null;
  }

  @Override
  long used(Ask ask, long at) {
    return levelAt(ask, at).roundedUp() + heldAt(at);
  }

  @Override
  long waitFor(Ask ask, long at, long units) {
    // Held units that must drain too cannot start to before their release.
    long from = heldAt(at) <= units ? at : later <= units ? release : laterRelease;
    Level excess = levelAt(ask, from).plus(heldAt(from)).minus(Level.of(units), ask.period());
    return Math.min(from - at + timeToDrain(ask, from, excess), HORIZON);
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
        passReleases(go);
      } else {
        hold(cost, go);
        noteCharge(ask, go);
        return;
      }
    }
    level = level.plus(cost);
    noteCharge(ask, at);
  }

  private void noteCharge(Ask ask, long joins) {
    if (marks == null && ask.estimates() > 0) {
      marks = new Marks();
    }
    if (marks != null) {
      marks.noteCharge(ask, joins, time, level);
    }
  }

  @Override
  void backdate(Ask ask, long at, long cost) {
    advance(ask, at);
    Level left = drain(ask, ask.receiptLevel(), Math.min(ask.receiptTime(), at), at);
    level = level.plus(left.min(Level.of(cost)), ask.period());
  }

  @Override
  void pauseAt(Ask ask, long at) {
    advance(ask, at);
    Level untilThen = drained(ask, at, at + ask.leastDelay()).min(Level.of(MAX_USED / 2));
    Level least = untilThen.plus(ask.isLeaky() ? 0 : ask.capacity() - 1);
    level = level.isBelow(least) ? least : level;
  }

  @Override
  void refundNewest(Ask ask, long at) {
    advance(ask, at);
    long fromHeld = removeNewestHeld(ask.cost());
    level = level.minus(Level.of(ask.cost() - fromHeld), ask.period());
    if (marks != null) {
      marks.lower(level, at, ask.period());
    }
  }

  @Override
  void refund(Ask ask, long now, boolean onlyLast) {
    long at = !onlyLast && held == 0 && ask.receiptTime() <= time ? time : now;
    advance(ask, at);
    if (ask.receiptTime() > at) {
      if (later > 0 && ask.receiptTime() == laterRelease) {
        removeNewestHeld(Math.min(ask.cost(), later));
      } else if (ask.receiptTime() == release) {
        held = Math.max(held - ask.cost(), later);
      }
    } else {
      Level left = drain(ask, ask.receiptLevel(), ask.receiptTime(), at);
      Level cost = Level.of(ask.cost());
      Level given = !onlyLast || left.equals(level) ? left.min(cost).min(level) : Level.ZERO;
      if (marks != null) {
        given = marks.giveBack(ask, given, drain(ask, cost, ask.receiptTime(), at), at);
      }
      level = level.minus(given, ask.period());
    }
    if (marks != null) {
      if (ask.estimates() > 0) {
        marks.close(ask.receiptTime(), at, ask.period());
      }
      marks.lower(level, at, ask.period());
    }
  }

  private void hold(long units, long go) {
    if (held == 0) {
      release = go;
    } else if (go > release) {
      laterRelease = later > 0 ? Math.max(laterRelease, go) : go;
      later += units;
    }
    held += units;
  }

  private long removeNewestHeld(long units) {
    long removed = Math.min(units, held);
    held -= removed;
    later = Math.max(later - removed, 0);
    return removed;
  }

  private void advance(Ask ask, long to) {
    while (marks != null && time < to) {
      long until = held > 0 ? Math.min(release, to) : to;
      marks.lower(drain(ask, level, time, until), time, ask.period());
      marks.join(time, until, levelAt(ask, until), ask.period());
      drainUntil(ask, until);
    }
    drainUntil(ask, to);
  }

  private void drainUntil(Ask ask, long to) {
    level = levelAt(ask, to);
    passReleases(to);
    time = to;
  }

  private void passReleases(long to) {
    held = heldAt(to);
    if (release <= to && later > 0) {
      release = laterRelease;
      later = 0;
    }
  }

  private long heldAt(long at) {
    return at < release ? held : at < laterRelease ? later : 0;
  }

  private Level levelAt(Ask ask, long at) {
    if (held == 0 || at < release) {
      return drain(ask, level, time, at);
    }
    Level released = drain(ask, level, time, release).plus(held - later);
    if (later == 0 || at < laterRelease) {
      return drain(ask, released, release, at);
    }
    return drain(ask, drain(ask, released, release, laterRelease).plus(later), laterRelease, at);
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
