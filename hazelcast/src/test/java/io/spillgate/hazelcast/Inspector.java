package io.spillgate.hazelcast;

import com.hazelcast.core.HazelcastInstance;
import com.hazelcast.core.HazelcastInstanceAware;
import com.hazelcast.instance.impl.HazelcastInstanceImpl;
import com.hazelcast.instance.impl.Node;
import com.hazelcast.internal.serialization.Data;
import com.hazelcast.map.EntryProcessor;
import com.hazelcast.map.impl.LazyMapEntry;
import com.hazelcast.map.impl.MapService;
import com.hazelcast.map.impl.recordstore.RecordStore;
import com.hazelcast.nio.ObjectDataInput;
import com.hazelcast.nio.ObjectDataOutput;
import com.hazelcast.nio.serialization.IdentifiedDataSerializable;
import java.io.IOException;
import java.nio.charset.StandardCharsets;
import java.util.HexFormat;
import java.util.Map;

/**
 * Lets the Rust tests see and spoil what is stored. The request and the reply are text.
 *
 * <ul>
 *   <li>{@code list MAP}: the owner's port, then a line for each entry of the partition, expired or
 *       not, with its key and value in hex and its expiry in milliseconds since the epoch.
 *   <li>{@code held MAP}: how many entries the owner holds in all partitions, backups included.
 *   <li>{@code put HEX}, {@code text WORD}: sets the entry to a byte array or a string.
 *   <li>{@code remove}: removes the entry, as its expiry would.
 * </ul>
 */
public final class Inspector
    implements EntryProcessor<byte[], Object, byte[]>,
        IdentifiedDataSerializable,
        HazelcastInstanceAware {
  private static final long serialVersionUID = 1L;
  private static final int DATA_HEADER_SIZE = 12;

  private byte[] request;
  private transient Node node;

  @Override
  public byte[] process(Map.Entry<byte[], Object> entry) {
    String[] words = new String(request, StandardCharsets.UTF_8).split(" ", 2);
    StringBuilder reply = new StringBuilder();
    switch (words[0]) {
      case "put" -> entry.setValue(HexFormat.of().parseHex(words[1]));
      case "text" -> entry.setValue(words[1]);
      case "remove" -> entry.setValue(null);
      case "held" -> reply.append(held(words[1]));
      default -> {
        Data key = ((LazyMapEntry<?, ?>) entry).getKeyData();
        list(store(node.getPartitionService().getPartitionId(key), words[1]), reply);
      }
    }
    return reply.toString().getBytes(StandardCharsets.UTF_8);
  }

  private void list(RecordStore<?> store, StringBuilder reply) {
    reply.append(node.getThisAddress().getPort());
    store.forEach(
        (key, record) -> {
          long expiry = store.getExpirySystem().getExpiryMetadata(key).getExpirationTime();
          reply.append("\n" + hex(key) + " " + hex((Data) record.getValue()) + " " + expiry);
        },
        false,
        true);
  }

  private int held(String map) {
    int count = 0;
    for (int id = 0; id < node.getPartitionService().getPartitionCount(); id++) {
      RecordStore<?> store = store(id, map);
      count += store == null ? 0 : store.size();
    }
    return count;
  }

  private RecordStore<?> store(int partition, String map) {
    MapService maps = node.getNodeEngine().getService(MapService.SERVICE_NAME);
    return maps.getMapServiceContext().getExistingRecordStore(partition, map);
  }

  private static String hex(Data data) {
    return HexFormat.of().formatHex(data.toByteArray(), DATA_HEADER_SIZE, data.totalSize());
  }

  @Override
  public EntryProcessor<byte[], Object, byte[]> getBackupProcessor() {
    return null;
  }

  @Override
  public void setHazelcastInstance(HazelcastInstance member) {
    node = ((HazelcastInstanceImpl) member).node;
  }

  @Override
  public int getFactoryId() {
    return FixtureFactory.FACTORY_ID;
  }

  @Override
  public int getClassId() {
    return FixtureFactory.INSPECTOR;
  }

  @Override
  public void writeData(ObjectDataOutput out) throws IOException {
    out.writeByteArray(request);
  }

  @Override
  public void readData(ObjectDataInput in) throws IOException {
    request = in.readByteArray();
  }
}
