package io.spillgate.hazelcast;

/** A stored value that this version did not write. */
final class DamagedValueException extends RuntimeException {
  private static final long serialVersionUID = 1L;

  /** The state's key, as the very array that the call holds. */
  final byte[] key;

  private DamagedValueException(byte[] key) {
    super(null, null, false, false);
    this.key = key;
  }

  static void unless(boolean isSound, byte[] key) {
    if (!isSound) {
      throw new DamagedValueException(key);
    }
  }
}
