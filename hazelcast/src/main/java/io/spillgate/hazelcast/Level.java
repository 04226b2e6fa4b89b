package io.spillgate.hazelcast;

import java.math.BigInteger;

/** An amount in a bucket: whole units, and a fraction in parts of the period. Never rounded. */
record Level(long whole, long fraction) {
  static final Level ZERO = of(0);

  /** More than any bucket holds, and small enough to add to. */
  private static final BigInteger PLENTY = BigInteger.ONE.shiftLeft(60);

  static Level of(long whole) {
    return new Level(whole, 0);
  }

  /** The quotient, capped at 2^60, and the remainder of (a * b + c) / d. */
  static Level divide(long a, long b, long c, long d) {
    long product = a * b;
    if (Math.multiplyHigh(a, b) == 0 && product >>> 60 == 0) {
      return new Level((product + c) / d, (product + c) % d);
    }
    BigInteger[] exact =
        BigInteger.valueOf(a)
            .multiply(BigInteger.valueOf(b))
            .add(BigInteger.valueOf(c))
            .divideAndRemainder(BigInteger.valueOf(d));
    return new Level(exact[0].min(PLENTY).longValue(), exact[1].longValue());
  }

  long roundedUp() {
    return whole + Long.signum(fraction);
  }

  boolean isBelow(Level other) {
    return whole < other.whole || whole == other.whole && fraction < other.fraction;
  }

  Level min(Level other) {
    return isBelow(other) ? this : other;
  }

  Level plus(long units) {
    return new Level(whole + units, fraction);
  }

  Level plus(Level other, long period) {
    long sum = fraction + other.fraction;
    long carry = sum >= period ? 1 : 0;
    return new Level(whole + other.whole + carry, sum - carry * period);
  }

  /** Stops at zero. */
  Level minus(Level other, long period) {
    if (isBelow(other)) {
      return ZERO;
    }
    long borrow = fraction < other.fraction ? 1 : 0;
    return new Level(whole - other.whole - borrow, fraction - other.fraction + borrow * period);
  }
}
