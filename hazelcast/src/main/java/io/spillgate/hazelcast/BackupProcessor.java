package io.spillgate.hazelcast;

import com.hazelcast.nio.ObjectDataInput;
import com.hazelcast.nio.ObjectDataOutput;
import java.io.IOException;
import java.util.ArrayList;
import java.util.List;
import java.util.Map;

/**
 * Writes finished state to a backup.
 *
 * <p>By default a backup runs the owner's processor again, and would reach another result on its
 * own clock. The owner hands it one of these instead.
 */
final class BackupProcessor extends Processor {
  private static final long serialVersionUID = 1L;

  private String map;
  private transient List<Changes.Write> writes;

  BackupProcessor() {}

  BackupProcessor(String map, List<Changes.Write> writes) {
    this.map = map;
    this.writes = writes;
  }

  @Override
  public byte[] process(Map.Entry<byte[], Object> entry) {
    new Partition(member, map, entry).apply(writes, true);
    return null;
  }

  @Override
  public int getClassId() {
    return SpillgateFactory.BACKUP_PROCESSOR;
  }

  @Override
  public void writeData(ObjectDataOutput out) throws IOException {
    out.writeString(map);
    out.writeInt(writes.size());
    for (Changes.Write write : writes) {
      out.writeByteArray(write.key());
      out.writeByteArray(write.value());
      out.writeLong(write.ttlSeconds());
    }
  }

  @Override
  public void readData(ObjectDataInput in) throws IOException {
    map = in.readString();
    writes = new ArrayList<>();
    for (int left = in.readInt(); left > 0; left--) {
      writes.add(new Changes.Write(in.readByteArray(), in.readByteArray(), in.readLong()));
    }
  }
}
