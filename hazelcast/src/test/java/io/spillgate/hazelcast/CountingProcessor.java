package io.spillgate.hazelcast;

import com.hazelcast.map.EntryProcessor;
import com.hazelcast.nio.ObjectDataInput;
import com.hazelcast.nio.ObjectDataOutput;
import com.hazelcast.nio.serialization.IdentifiedDataSerializable;
import java.io.IOException;
import java.nio.ByteBuffer;
import java.util.Map;

/**
 * A counter for the tests of the Rust client.
 *
 * <p>The request is a long to add, then any padding. The reply is the new count, the port of the
 * member that ran it, and whether the call came to that member straight from the client.
 */
public final class CountingProcessor
    implements EntryProcessor<byte[], byte[], byte[]>, IdentifiedDataSerializable {
  private static final long serialVersionUID = 1L;
  private static final int PORT = Integer.getInteger("member.port");

  private byte[] request;
  private boolean forwarded;

  @Override
  public byte[] process(Map.Entry<byte[], byte[]> entry) {
    byte[] state = entry.getValue();
    long amount = ByteBuffer.wrap(request).getLong();
    long count = amount + (state == null ? 0 : ByteBuffer.wrap(state).getLong());
    if (amount != 0) {
      entry.setValue(ByteBuffer.allocate(Long.BYTES).putLong(count).array());
    }
    return ByteBuffer.allocate(Long.BYTES + Short.BYTES + 1)
        .putLong(count)
        .putShort((short) PORT)
        .put((byte) (forwarded ? 0 : 1))
        .array();
  }

  @Override
  public EntryProcessor<byte[], byte[], byte[]> getBackupProcessor() {
    return ByteBuffer.wrap(request).getLong() == 0 ? null : this;
  }

  @Override
  public int getFactoryId() {
    return FixtureFactory.FACTORY_ID;
  }

  @Override
  public int getClassId() {
    return FixtureFactory.COUNTING_PROCESSOR;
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
}
