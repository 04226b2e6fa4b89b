package io.spillgate.hazelcast;

/**
 * The first byte of every stored value. A layout that changes takes a new number, and the old one
 * stays readable. docs/hazelcast.md gives the layouts.
 */
final class Format {
  static final byte METER = 1;
  static final byte METER_WITH_HELD_UNITS = 2;
  static final byte LEDGER = 3;
  static final byte LEDGER_PAGE = 4;
  static final byte LAST_CALL = 5;
  static final byte METER_WITH_TWO_RELEASES = 6;
  static final byte METER_WITH_MARKS = 7;
  static final byte FOLDED_LEDGER = 8;
  static final byte FOLDED_PAGE = 9;

  private Format() {}

  static boolean is(byte[] value, byte format) {
    return value.length > 0 && value[0] == format;
  }
}
