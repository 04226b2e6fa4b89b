package io.spillgate.hazelcast;

import java.nio.ByteBuffer;

/** What a request wants of one limit. Times are microseconds. */
record Ask(
    Op op,
    Algorithm algorithm,
    int slots,
    long drainRate,
    long period,
    long capacity,
    long cost,
    long patienceForRoom,
    long patienceForTurn,
    long leastDelay,
    long receiptTime,
    Level receiptLevel) {

  /** In the order of their numbers on the wire, from 1. */
  enum Op {
    CHECK,
    PEEK,
    CHARGE,
    REFUND_NEWEST,
    REFUND,
    CANCEL,
    RESET
  }

  /** In the order of their numbers on the wire, from 1. */
  enum Algorithm {
    FIXED_WINDOW,
    SLIDING_LOG,
    SLIDING_COUNTER,
    TOKEN_BUCKET,
    TOKEN_BUCKET_BY_INTERVAL,
    LEAKY_BUCKET
  }

  private static final Op[] OPS = Op.values();
  private static final Algorithm[] ALGORITHMS = Algorithm.values();

  static Ask read(ByteBuffer in) {
    return new Ask(
        OPS[in.get() - 1],
        ALGORITHMS[in.get() - 1],
        in.getChar(),
        // Usage from before a limit was lowered to 0 must still expire some day.
        Math.max(U56.get(in), 1),
        U56.get(in),
        U56.get(in),
        U56.get(in),
        U56.get(in),
        U56.get(in),
        U56.get(in),
        U56.get(in),
        new Level(U56.get(in), U56.get(in)));
  }

  boolean isLeaky() {
    return algorithm == Algorithm.LEAKY_BUCKET;
  }
}
