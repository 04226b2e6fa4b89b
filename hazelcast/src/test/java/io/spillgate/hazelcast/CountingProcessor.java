package io.spillgate.hazelcast;

import com.hazelcast.internal.serialization.DataSerializerHook;
import com.hazelcast.map.EntryProcessor;
import com.hazelcast.nio.ObjectDataInput;
import com.hazelcast.nio.ObjectDataOutput;
import com.hazelcast.nio.serialization.DataSerializableFactory;
import com.hazelcast.nio.serialization.IdentifiedDataSerializable;
import java.io.IOException;
import java.nio.ByteBuffer;
import java.util.Map;
import java.util.concurrent.TimeUnit;

/**
 * A counter for the tests of the Rust client.
 *
 * <p>The request is a long to add, then any padding. The reply is the new count, the port of the
 * member that ran it, and whether the call came to that member straight from the client.
 */
public final class CountingProcessor
    implements EntryProcessor<byte[], byte[], byte[]>, IdentifiedDataSerializable {
  private static final long serialVersionUID = 1L;
  private static final int FACTORY_ID = 7001;
  private static final int CLASS_ID = 1;
  private static final int PORT = Integer.getInteger("member.port");

  private byte[] request;
  private boolean forwarded;
  private transient BackupProcessor backup;

  @Override
  public byte[] process(Map.Entry<byte[], byte[]> entry) {
    byte[] state = entry.getValue();
    long amount = ByteBuffer.wrap(request).getLong();
    long count = amount + (state == null ? 0 : ByteBuffer.wrap(state).getLong());
    if (amount != 0) {
      state = ByteBuffer.allocate(Long.BYTES).putLong(count).array();
      backup = new BackupProcessor(state, TimeUnit.HOURS.toMillis(1));
      backup.process(entry);
    }
    return ByteBuffer.allocate(Long.BYTES + Short.BYTES + 1)
        .putLong(count)
        .putShort((short) PORT)
        .put((byte) (forwarded ? 0 : 1))
        .array();
  }

  @Override
  public EntryProcessor<byte[], byte[], byte[]> getBackupProcessor() {
    return backup;
  }

  @Override
  public int getFactoryId() {
    return FACTORY_ID;
  }

  @Override
  public int getClassId() {
    return CLASS_ID;
  }

  /** Only a member that forwards a call writes it, so a null in front marks the extra hop. */
  @Override
  public void writeData(ObjectDataOutput out) throws IOException {
    out.writeByteArray(null);
    out.writeByteArray(request);
  }

  @Override
  public void readData(ObjectDataInput in) throws IOException {
    request = in.readByteArray();
    forwarded = request == null;
    if (forwarded) {
      request = in.readByteArray();
    }
  }

  /** Registers the processor on members that have the test classes. */
  public static final class Hook implements DataSerializerHook {
    @Override
    public int getFactoryId() {
      return FACTORY_ID;
    }

    @Override
    public DataSerializableFactory createFactory() {
      return classId -> classId == CLASS_ID ? new CountingProcessor() : null;
    }
  }
}
