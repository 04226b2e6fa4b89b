package io.spillgate.hazelcast;

import io.spillgate.hazelcast.Machine.Verdict;
import java.nio.ByteBuffer;
import java.time.Instant;
import java.util.Arrays;
import java.util.List;

/**
 * The steps of one round trip, on the keys of one partition.
 * crates/spillgate/src/store/shared/wire/mod.rs describes the request and the reply.
 */
final class Call {
  private static final byte KIND_METER = 0;
  private static final byte[] NO_METER = {0};
  private static final byte[] DAMAGED = {(byte) 255};
  private static final int REPORT_SIZE = Short.BYTES + 6 * U56.BYTES;
  private static final byte CUT_SHORT = (byte) 255;

  /** How much a call reads besides its keys. Most of that is also written, and backed up. */
  private static final int MOST_PAGES = 128;

  /** With a {@code setSize}, it is the first of that many that are decided all or nothing. */
  private record Step(int key, Ask ask, int times, int setSize) {}

  /** The writes are yet to be made. */
  record Outcome(byte[] reply, List<Changes.Write> writes) {}

  private final Partition partition;
  private final byte[][] keys;
  private final byte[] kinds;
  private final Step[] steps;
  private final boolean isManualClock;
  private final boolean mayStop;
  private final long now;

  private final boolean[] isDamaged;
  private final Machine[] machines;

  /** Each key's part of the reply, once it has been read. */
  private final byte[][] found;

  private final ByteBuffer reports;

  /** {@code mayStop} if the node knows to send again the steps that a call leaves. */
  Call(Partition partition, byte[][] keys, ByteBuffer request, boolean mayStop) {
    this.mayStop = mayStop;
    this.partition = partition;
    this.keys = keys;
    long manualTime = U56.get(request);
    isManualClock = manualTime > 0;
    now = isManualClock ? manualTime - 1 : memberTime();
    final Ask[] asks = new Ask[request.getChar()];
    steps = new Step[request.getChar()];
    kinds = new byte[keys.length];
    request.get(kinds);
    for (int i = 0; i < asks.length; i++) {
      asks[i] = Ask.read(request);
    }
    for (int i = 0; i < steps.length; i++) {
      int key = request.getChar() - 1;
      steps[i] = new Step(key, asks[request.getChar() - 1], request.getChar(), request.get());
    }
    isDamaged = new boolean[keys.length];
    machines = new Machine[keys.length];
    found = new byte[keys.length][];
    reports = ByteBuffer.allocate(steps.length * Math.max(Meter.LARGEST_SIZE, REPORT_SIZE));
  }

  private static long memberTime() {
    Instant now = Instant.now();
    return now.getEpochSecond() * 1_000_000 + now.getNano() / 1000;
  }

  Outcome run() {
    while (true) {
      try {
        return attempt();
      } catch (DamagedValueException damage) {
        // A page is read only when a step needs it. Start again, without its key.
        isDamaged[Arrays.asList(keys).indexOf(damage.key)] = true;
      }
    }
  }

  private Outcome attempt() {
    reports.clear();
    Arrays.fill(found, null);
    Arrays.fill(machines, null);
    // The partition's thread serves nobody else meanwhile.
    int mostReads = mayStop ? partition.reads + keys.length + MOST_PAGES : Integer.MAX_VALUE;
    int first = 0;
    while (first < steps.length && partition.reads < mostReads) {
      first = apply(first, first + steps[first].setSize);
    }
    Changes changes = new Changes(now, isManualClock);
    for (Machine machine : machines) {
      if (machine != null) {
        machine.save(changes);
      }
    }
    return new Outcome(reply(steps.length - first), changes.writes);
  }

  private byte[] reply(int stepsLeft) {
    int most = 1 + Short.BYTES + U56.BYTES + keys.length * Meter.LARGEST_SIZE + reports.position();
    ByteBuffer out = ByteBuffer.allocate(most);
    if (stepsLeft > 0) {
      out.put(CUT_SHORT).putShort((short) stepsLeft);
    }
    U56.put(out, now);
    for (byte[] part : found) {
      out.put(part == null ? NO_METER : part);
    }
    return Arrays.copyOf(out.put(reports.flip()).array(), out.position());
  }

  /** Reads a key when a step first needs it. A damaged one gets no machine. */
  private void load(int key) {
    if (found[key] != null) {
      return;
    }
    byte[] value = partition.get(keys[key]);
    try {
      machines[key] = isDamaged[key] ? null : machine(key, value);
    } catch (DamagedValueException damage) {
      machines[key] = null;
    }
    if (machines[key] instanceof Meter meter && value != null) {
      found[key] = Format.is(value, Format.METER_WITH_MARKS) ? meter.value() : value;
    } else {
      found[key] = machines[key] == null ? DAMAGED : NO_METER;
    }
  }

  private Machine machine(int key, byte[] value) {
    return kinds[key] == KIND_METER
        ? new Meter(keys[key], value, now)
        : new Ledger(keys[key], value, now, partition);
  }

  /** Applies one set of steps. Only a check or a peek has more than one. Returns the next step. */
  private int apply(int first, int end) {
    Step step = steps[first];
    for (int i = first; i < end; i++) {
      load(steps[i].key);
    }
    boolean guards = step.ask.op() == Ask.Op.GUARD;
    if ((guards || step.ask.op() == Ask.Op.RESET) && machines[step.key] == null) {
      machines[step.key] = machine(step.key, null);
    }
    for (int i = first; i < end; i++) {
      if (machines[steps[i].key] == null) {
        return end;
      }
    }
    Machine machine = machines[step.key];
    boolean skips = guards && machine.used(step.ask, machine.at()) == 0;
    switch (step.ask.op()) {
      case CHECK, PEEK -> decide(first, end);
      case CHARGE -> report(step, Verdict.NONE, machine.charge(step.ask, 0) ? 1 : 0);
      case RENEW -> report(step, Verdict.NONE, machine.renew(step.ask) ? 1 : 0);
      case PAUSE -> {
        machine.pause(step.ask);
        report(step, Verdict.NONE, 0);
      }
      case RESET, GUARD -> {
        report(step, Verdict.NONE, 0);
        machine.reset(step.ask);
      }
      default -> {
        report(step, Verdict.NONE, machine.correct(step.ask) ? 1 : 0);
        boolean settles = step.ask.op() == Ask.Op.REFUND && step.ask.estimates() > 0;
        if (settles && machine instanceof Meter meter) {
          reports.put(meter.value());
        }
      }
    }
    return skips ? end + (int) step.ask.cost() : end;
  }

  /** Admits a set as many times as it asks, or until one of its limits has no room. */
  private void decide(int first, int end) {
    Verdict[] verdicts = new Verdict[end - first];
    int[] timesCharged = new int[end - first];
    boolean admitted = steps[first].ask.op() == Ask.Op.CHECK;
    int timesLeft = steps[first].times;
    do {
      long longest = steps[first].ask.leastDelay();
      for (int i = first; i < end; i++) {
        Verdict verdict = machines[steps[i].key].assess(steps[i].ask);
        verdicts[i - first] = verdict;
        admitted &= verdict.retryAfter() == 0;
        longest = Math.max(longest, verdict.delay());
      }
      for (int i = first; admitted && i < end; i++) {
        verdicts[i - first] = new Verdict(0, longest);
        timesCharged[i - first] += machines[steps[i].key].charge(steps[i].ask, longest) ? 1 : 0;
      }
    } while (admitted && --timesLeft > 0);
    for (int i = first; i < end; i++) {
      report(steps[i], verdicts[i - first], timesCharged[i - first]);
    }
  }

  /** A meter needs no report, as the client works out its decisions from the state that it had. */
  private void report(Step step, Verdict verdict, int timesCharged) {
    if (machines[step.key] instanceof Ledger ledger) {
      long used = ledger.used(step.ask, ledger.at());
      long oneMoreFree = Math.max(Math.min(used, step.ask.capacity()) - 1, 0);
      U56.put(
          reports.putShort((short) timesCharged),
          verdict.retryAfter(),
          verdict.delay(),
          used,
          ledger.onTheClock(ledger.waitFor(step.ask, ledger.at(), 0)),
          ledger.onTheClock(ledger.waitFor(step.ask, ledger.at(), oneMoreFree)),
          ledger.receipt);
    }
  }
}
