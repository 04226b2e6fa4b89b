package io.spillgate.hazelcast;

import com.hazelcast.internal.serialization.DataSerializerHook;
import com.hazelcast.nio.serialization.DataSerializableFactory;

/** Registers the processors of the Rust tests, on members that have the test classes. */
public final class FixtureFactory implements DataSerializerHook {
  static final int FACTORY_ID = 7001;
  static final int COUNTING_PROCESSOR = 1;
  static final int INSPECTOR = 2;

  @Override
  public int getFactoryId() {
    return FACTORY_ID;
  }

  @Override
  public DataSerializableFactory createFactory() {
    return classId -> switch (classId) {
      case COUNTING_PROCESSOR -> new CountingProcessor();
      case INSPECTOR -> new Inspector();
      default -> null;
    };
  }
}
