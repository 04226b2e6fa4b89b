package io.spillgate.hazelcast;

import java.nio.ByteBuffer;

/** The wire's integer: seven bytes, big-endian, and no more than {@link #MAX}. */
final class U56 {
  static final int BYTES = 7;
  static final long MAX = (1L << 53) - 1;

  private U56() {}

  static long get(ByteBuffer in) {
    return (in.get() & 0xffL) << 48 | (long) in.getChar() << 32 | in.getInt() & 0xffffffffL;
  }

  static void put(ByteBuffer out, long... values) {
    for (long value : values) {
      out.put((byte) (value >> 48)).putShort((short) (value >> 32)).putInt((int) value);
    }
  }
}
