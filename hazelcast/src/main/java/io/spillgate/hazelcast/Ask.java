package io.spillgate.hazelcast;

import java.nio.ByteBuffer;
import java.util.Arrays;

/** What a request wants of one limit. Times are microseconds. */
record Ask(
    Op op,
    Algorithm algorithm,
    int slots,
    int estimates,
    long drainRate,
    long period,
    long capacity,
    long cost,
    long patienceForRoom,
    long patienceForTurn,
    long leastDelay,
    long receiptTime,
    Level receiptLevel,
    long[] edges) {

  /** In the order of their numbers on the wire, from 1. */
  enum Op {
    CHECK,
    PEEK,
    CHARGE,
    REFUND_NEWEST,
    REFUND,
    CANCEL,
    RESET,
    RENEW,
    PAUSE,
    BACKDATE,
    GUARD
  }

  /** In the order of their numbers on the wire, from 0. */
  enum Algorithm {
    CALENDAR,
    FIXED_WINDOW,
    SLIDING_LOG,
    SLIDING_COUNTER,
    TOKEN_BUCKET,
    TOKEN_BUCKET_BY_INTERVAL,
    LEAKY_BUCKET
  }

  private static final int ESTIMATE = 128;
  private static final Op[] OPS = Op.values();
  private static final Algorithm[] ALGORITHMS = Algorithm.values();

  static Ask read(ByteBuffer in) {
    byte code = in.get();
    Algorithm algorithm = ALGORITHMS[in.get()];
    int slots = in.getChar();
    return new Ask(
        OPS[(code & ~ESTIMATE & 0xff) - 1],
        algorithm,
        slots,
        (code & ESTIMATE) > 0 ? slots : 0,
        // Usage from before a limit was lowered to 0 must still expire some day.
        Math.max(U56.get(in), 1),
        U56.get(in),
        U56.get(in),
        U56.get(in),
        U56.get(in),
        U56.get(in),
        U56.get(in),
        U56.get(in),
        new Level(U56.get(in), U56.get(in)),
        readEdges(in, algorithm == Algorithm.CALENDAR ? in.getChar() : 0));
  }

  private static long[] readEdges(ByteBuffer in, int count) {
    long[] edges = new long[count];
    Arrays.setAll(edges, index -> U56.get(in));
    return edges;
  }

  /** When a hit that goes ahead at {@code time} stops counting in a ledger. */
  long expiry(long time) {
    if (algorithm != Algorithm.FIXED_WINDOW && algorithm != Algorithm.CALENDAR) {
      return time + period;
    }
    long origin = 0;
    for (long edge : edges) {
      if (time < edge) {
        return edge;
      }
      origin = edge;
    }
    return time - (time - origin) % period + period;
  }

  boolean isLeaky() {
    return algorithm == Algorithm.LEAKY_BUCKET;
  }
}
