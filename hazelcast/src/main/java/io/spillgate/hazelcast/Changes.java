package io.spillgate.hazelcast;

import java.util.ArrayList;
import java.util.List;

/** What a call writes. Nothing reaches the map until the whole call is decided. */
final class Changes {
  /** A null value removes the entry. */
  record Write(byte[] key, byte[] value, long ttlSeconds) {}

  private static final long SECOND = 1_000_000;

  /** Hazelcast rounds an expiry down to a second, and the clock may step back by another. */
  private static final long MARGIN_SECONDS = 2;

  /** A manual clock says nothing about real time. */
  private static final long MANUAL_CLOCK_SECONDS = 3600;

  final List<Write> writes = new ArrayList<>();
  private final long now;
  private final long marginSeconds;

  Changes(long now, boolean isManualClock) {
    this.now = now;
    this.marginSeconds = MARGIN_SECONDS + (isManualClock ? MANUAL_CLOCK_SECONDS : 0);
  }

  /** Keeps a value until just after {@code until}, a time on the call's clock. */
  void put(byte[] key, byte[] value, long until) {
    long seconds = (Math.max(until - now, 0) + SECOND - 1) / SECOND;
    writes.add(new Write(key, value, seconds + marginSeconds));
  }

  void remove(byte[] key) {
    writes.add(new Write(key, null, 0));
  }
}
