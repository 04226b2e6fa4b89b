package io.spillgate.bench;

import com.hazelcast.nio.serialization.Serializer;
import com.hazelcast.nio.serialization.SerializerHook;
import io.github.bucket4j.grid.hazelcast.HazelcastEntryProcessor;
import io.github.bucket4j.grid.hazelcast.SimpleBackupProcessor;
import io.github.bucket4j.grid.hazelcast.VersionedBackupProcessor;
import io.github.bucket4j.grid.hazelcast.serialization.HazelcastEntryProcessorSerializer;
import io.github.bucket4j.grid.hazelcast.serialization.SimpleBackupProcessorSerializer;
import io.github.bucket4j.grid.hazelcast.serialization.VersionedBackupProcessorSerializer;

/** Turns on Bucket4j's optional fast serializers, in its client and on the members. */
public abstract class Serializers implements SerializerHook<Object> {
  private final Class<?> type;
  private final Serializer serializer;

  Serializers(Class<?> type, Serializer serializer) {
    this.type = type;
    this.serializer = serializer;
  }

  @Override
  @SuppressWarnings("unchecked")
  public Class<Object> getSerializationType() {
    return (Class<Object>) type;
  }

  @Override
  public Serializer createSerializer() {
    return serializer;
  }

  @Override
  public boolean isOverwritable() {
    return true;
  }

  /** For requests. */
  public static final class Processor extends Serializers {
    public Processor() {
      super(HazelcastEntryProcessor.class, new HazelcastEntryProcessorSerializer(1000));
    }
  }

  /** For backups without a TTL. */
  public static final class SimpleBackup extends Serializers {
    public SimpleBackup() {
      super(SimpleBackupProcessor.class, new SimpleBackupProcessorSerializer(1001));
    }
  }

  /** For backups with one. */
  public static final class VersionedBackup extends Serializers {
    public VersionedBackup() {
      super(VersionedBackupProcessor.class, new VersionedBackupProcessorSerializer(1002));
    }
  }
}
