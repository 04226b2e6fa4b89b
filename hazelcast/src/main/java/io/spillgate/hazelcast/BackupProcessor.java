package io.spillgate.hazelcast;

import com.hazelcast.map.EntryProcessor;
import com.hazelcast.map.ExtendedMapEntry;
import com.hazelcast.nio.ObjectDataInput;
import com.hazelcast.nio.ObjectDataOutput;
import com.hazelcast.nio.serialization.IdentifiedDataSerializable;
import java.io.IOException;
import java.util.Map;
import java.util.concurrent.TimeUnit;

/**
 * Writes finished state to an entry.
 *
 * <p>By default a backup runs the owner's processor again, and would reach another result on its
 * own clock. The owner hands it one of these instead.
 */
final class BackupProcessor
    implements EntryProcessor<byte[], byte[], byte[]>, IdentifiedDataSerializable {
  private static final long serialVersionUID = 1L;

  private byte[] state;
  private long ttlMillis;

  BackupProcessor() {}

  /** A null state removes the entry. Hazelcast reads a TTL of 0 as "for ever". */
  BackupProcessor(byte[] state, long ttlMillis) {
    this.state = state;
    this.ttlMillis = ttlMillis;
  }

  @Override
  public byte[] process(Map.Entry<byte[], byte[]> entry) {
    ((ExtendedMapEntry<byte[], byte[]>) entry).setValue(state, ttlMillis, TimeUnit.MILLISECONDS);
    return null;
  }

  @Override
  public int getFactoryId() {
    return SpillgateFactory.FACTORY_ID;
  }

  @Override
  public int getClassId() {
    return SpillgateFactory.BACKUP_PROCESSOR;
  }

  @Override
  public void writeData(ObjectDataOutput out) throws IOException {
    out.writeByteArray(state);
    out.writeLong(ttlMillis);
  }

  @Override
  public void readData(ObjectDataInput in) throws IOException {
    state = in.readByteArray();
    ttlMillis = in.readLong();
  }
}
