package io.spillgate.hazelcast;

/**
 * One key's usage under one limit, for the length of a call.
 *
 * <p>This class, {@link Meter} and {@link Ledger} are a copy of crates/spillgate/src/algorithm,
 * which gives the reasons for what they do. Generated timelines hold the copy to the original.
 * Times are microseconds since the epoch, and {@code at} is never before {@link #time}.
 */
abstract sealed class Machine permits Meter, Ledger {
  static final long NEVER = U56.MAX;
  static final long HORIZON = 1L << 52;
  static final long MAX_USED = 1_000_000_000_000_000L;

  /** A request is admitted if it need not retry. */
  record Verdict(long retryAfter, long delay) {
    static final Verdict NONE = new Verdict(0, 0);
  }

  protected final byte[] key;

  /** When it was last charged. */
  protected long time;

  private final long now;

  /** The last ask that changed the state, if any did. */
  private Ask changedBy;

  Machine(byte[] key, long now) {
    this.key = key;
    this.now = now;
  }

  /** Units that count at {@code at}, rounded up. */
  abstract long used(Ask ask, long at);

  /** How long after {@code at} no more than {@code units} count. */
  abstract long waitFor(Ask ask, long at, long units);

  /** Records {@code cost} units that go ahead {@code lead} after {@code at}. */
  abstract void add(Ask ask, long at, long lead, long cost);

  /** Records up to {@code cost} units that went ahead earlier, as far as they still count. */
  abstract void backdate(Ask ask, long at, long cost);

  /** Makes the key wait at least the ask's least delay. */
  abstract void pauseAt(Ask ask, long at);

  abstract void refundNewest(Ask ask, long at);

  /** With {@code onlyLast}, does nothing if a newcomer could then jump the queue. */
  abstract void refund(Ask ask, long at, boolean onlyLast);

  abstract void clear();

  /** Writes a state that counts until {@code until}. */
  abstract void write(Changes changes, long until);

  /** A key's time never goes back, so a clock that does grants nothing. */
  final long at() {
    return Math.max(now, time);
  }

  /** A wait from the key's time, as a wait from now. */
  final long onTheClock(long wait) {
    return wait == 0 ? 0 : wait + at() - now;
  }

  final Verdict assess(Ask ask) {
    if (ask.cost() > ask.capacity() || ask.capacity() == 0) {
      return new Verdict(NEVER, 0);
    }
    long delay = onTheClock(waitFor(ask, at(), ask.capacity() - ask.cost()));
    long retry = Math.max(delay - ask.patienceForRoom(), 0);
    if (delay > 0 && ask.patienceForRoom() > 0) {
      retry = Math.max(retry, onTheClock(waitFor(ask, at(), MAX_USED - ask.cost())));
    }
    if (ask.isLeaky()) {
      delay = waitFor(ask, at(), 0);
      retry = Math.max(retry, onTheClock(Math.max(delay - ask.patienceForTurn(), 0)));
    }
    return new Verdict(retry, retry == 0 ? delay : 0);
  }

  /** Charges without deciding, and returns whether there was anything to charge. */
  final boolean charge(Ask ask, long delay) {
    long cost = Math.min(ask.cost(), MAX_USED - used(ask, at()));
    if (cost <= 0 || ask.capacity() == 0) {
      return false;
    }
    // A leaky bucket's delay is a length of queue; any other is a time on the clock.
    add(ask, at(), ask.isLeaky() ? delay : Math.max(delay - (at() - now), 0), cost);
    changedBy = ask;
    return true;
  }

  /** Backdates, refunds or cancels, and returns whether it cancelled a turn. */
  final boolean correct(Ask ask) {
    long before = used(ask, at());
    boolean cancels = ask.op() == Ask.Op.CANCEL;
    boolean hasQueue = this instanceof Meter || before >= ask.capacity();
    switch (ask.op()) {
      case BACKDATE -> backdate(ask, at(), Math.max(Math.min(ask.cost(), MAX_USED - before), 0));
      case REFUND_NEWEST -> refundNewest(ask, at());
      default -> refund(ask, at(), ask.isLeaky() || cancels && hasQueue);
    }
    changedBy = ask;
    long after = used(ask, at());
    if (after == 0) {
      reset(ask);
    }
    return cancels && after < before;
  }

  final boolean renew(Ask ask) {
    refund(ask, at(), false);
    return charge(ask, 0);
  }

  final void pause(Ask ask) {
    pauseAt(ask, at());
    changedBy = ask;
  }

  final void reset(Ask ask) {
    time = 0;
    clear();
    changedBy = ask;
  }

  final void save(Changes changes) {
    if (changedBy == null) {
      return;
    }
    long wait = waitFor(changedBy, at(), 0);
    if (wait == 0) {
      changes.remove(key);
    } else {
      write(changes, at() + wait);
    }
  }
}
