package io.spillgate.hazelcast;

import com.hazelcast.cluster.Address;
import com.hazelcast.core.HazelcastInstance;
import com.hazelcast.instance.BuildInfoProvider;
import com.hazelcast.instance.impl.HazelcastInstanceImpl;
import com.hazelcast.instance.impl.Node;
import com.hazelcast.internal.serialization.Data;
import com.hazelcast.internal.serialization.impl.HeapData;
import com.hazelcast.map.impl.LazyMapEntry;
import com.hazelcast.map.impl.MapService;
import com.hazelcast.map.impl.MapServiceContext;
import com.hazelcast.map.impl.recordstore.RecordStore;
import com.hazelcast.wan.impl.CallerProvenance;
import java.nio.ByteBuffer;
import java.util.Arrays;
import java.util.List;
import java.util.Map;
import java.util.concurrent.ThreadLocalRandom;

/**
 * The entries of a map that share a partition with the one that a processor runs on. A partition
 * has one thread, so the processor has them all to itself.
 *
 * <p>Hazelcast has no public way to reach them, so this class uses its internal API, with the calls
 * that Hazelcast itself makes for a processor's own entry. docs/hazelcast.md says why.
 */
final class Partition {
  /** A serialized byte array starts with a partition hash, this type and its length. */
  private static final int BYTE_ARRAY = -12;

  private static final int DATA_HEADER_SIZE = 3 * Integer.BYTES;

  /** Overrides any that the map is configured with, which would end live usage. */
  private static final long NO_IDLE_LIMIT = 0;

  private static final long EXPIRY_FROM_TTL = -1;

  /** A sweep looks at a hundred entries, so this many new ones each pay for three. */
  private static final int NEW_ENTRIES_PER_SWEEP = 32;

  private static final int BYTES_PER_READ = 2048;

  private final RecordStore<?> store;
  private final int hash;

  /** How many entries have been read. A large one counts as several. */
  int reads;

  Partition(HazelcastInstance member, String map, Map.Entry<?, ?> entry) {
    Node node = ((HazelcastInstanceImpl) member).node;
    Data key = ((LazyMapEntry<?, ?>) entry).getKeyData();
    MapService maps = node.getNodeEngine().getService(MapService.SERVICE_NAME);
    int id = node.getPartitionService().getPartitionId(key);
    store = maps.getMapServiceContext().getRecordStore(id, map);
    hash = key.getPartitionHash();
  }

  /** Null if this member has the methods that are called here; otherwise, what to do about it. */
  static String misfit() {
    try {
      HazelcastInstanceImpl.class.getField("node");
      LazyMapEntry.class.getMethod("getKeyData");
      MapServiceContext.class.getMethod("getRecordStore", int.class, String.class);
      Class<?> type = RecordStore.class;
      type.getMethod("get", Data.class, boolean.class, Address.class, boolean.class);
      type.getMethod("setWithUncountedAccess",
          Data.class, Object.class, boolean.class, long.class, long.class);
      type.getMethod("putBackupForEntryProcessor", Data.class, Object.class, boolean.class,
          long.class, long.class, long.class, CallerProvenance.class);
      type.getMethod("delete", Data.class, CallerProvenance.class);
      type.getMethod("removeBackup", Data.class, CallerProvenance.class);
      type.getMethod("evictEntries", Data.class);
      type.getMethod("evictExpiredEntries", int.class, long.class, boolean.class);
      return null;
    } catch (ReflectiveOperationException | LinkageError missing) {
      return "spillgate-hazelcast.jar does not fit Hazelcast "
          + BuildInfoProvider.getBuildInfo().getVersion()
          + ": run Hazelcast 5.6 or 5.7 on every member,"
          + " or a version of Spillgate that supports this one";
    }
  }

  /** Null if there is no entry, and empty if its value is not a byte array. */
  byte[] get(byte[] key) {
    reads++;
    Object value = store.get(serialize(key, hash), false, null, true);
    if (value instanceof Data data && data.getType() == BYTE_ARRAY) {
      reads += data.totalSize() / BYTES_PER_READ;
      return Arrays.copyOfRange(data.toByteArray(), DATA_HEADER_SIZE, data.totalSize());
    }
    return value == null || value instanceof byte[] ? (byte[]) value : new byte[0];
  }

  void apply(List<Changes.Write> writes, boolean isBackup) {
    int created = 0;
    for (Changes.Write write : writes) {
      Data key = serialize(write.key(), hash);
      int size = store.size();
      if (write.value() == null) {
        remove(key, isBackup);
      } else {
        put(key, serialize(write.value(), 0), write.ttlSeconds() * 1000, isBackup);
      }
      if (store.size() > size) {
        created++;
        // Does nothing unless the map is configured with a size limit.
        store.evictEntries(key);
      }
    }
    // Hazelcast's own sweep gets a millisecond every few seconds, which a flood of keys outruns.
    if (ThreadLocalRandom.current().nextInt(NEW_ENTRIES_PER_SWEEP) < created) {
      for (int paid = 0; paid < created; paid += NEW_ENTRIES_PER_SWEEP) {
        store.evictExpiredEntries(0, System.currentTimeMillis(), isBackup);
      }
    }
  }

  private void put(Data key, Data value, long ttlMillis, boolean isBackup) {
    if (isBackup) {
      store.putBackupForEntryProcessor(
          key, value, true, ttlMillis, NO_IDLE_LIMIT, EXPIRY_FROM_TTL, CallerProvenance.NOT_WAN);
    } else {
      store.setWithUncountedAccess(key, value, true, ttlMillis, NO_IDLE_LIMIT);
    }
  }

  private void remove(Data key, boolean isBackup) {
    if (isBackup) {
      store.removeBackup(key, CallerProvenance.NOT_WAN);
    } else {
      store.delete(key, CallerProvenance.NOT_WAN);
    }
  }

  private static Data serialize(byte[] bytes, int partitionHash) {
    ByteBuffer data = ByteBuffer.allocate(DATA_HEADER_SIZE + bytes.length);
    data.putInt(partitionHash).putInt(BYTE_ARRAY).putInt(bytes.length).put(bytes);
    return new HeapData(data.array());
  }
}
