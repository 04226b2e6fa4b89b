package io.spillgate.bench;

import com.hazelcast.client.HazelcastClient;
import com.hazelcast.client.config.ClientConfig;
import com.hazelcast.map.IMap;
import io.github.bucket4j.BucketConfiguration;
import io.github.bucket4j.ConsumptionProbe;
import io.github.bucket4j.distributed.AsyncBucketProxy;
import io.github.bucket4j.distributed.ExpirationAfterWriteStrategy;
import io.github.bucket4j.distributed.proxy.ProxyManager;
import io.github.bucket4j.distributed.proxy.optimization.Optimizations;
import io.github.bucket4j.grid.hazelcast.Bucket4jHazelcast;
import java.time.Duration;
import java.util.Scanner;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.ExecutorService;
import java.util.concurrent.Executors;
import java.util.concurrent.ThreadLocalRandom;
import java.util.concurrent.atomic.LongAdder;
import java.util.function.IntFunction;

/**
 * Loads a cluster through Bucket4j's entry-processor back end. Its argument is a member's address.
 * For each line "MODE CALLERS KEYS MILLISECONDS" on its input, it prints how many it admitted.
 */
public final class Peer {
  private static final BucketConfiguration LIMIT =
      BucketConfiguration.builder()
          .addLimit(limit -> limit.capacity(50_000_000).refillGreedy(1, Duration.ofMinutes(1)))
          .build();
  private static final CompletableFuture<BucketConfiguration> READY_LIMIT =
      CompletableFuture.completedFuture(LIMIT);
  private static final ExecutorService THREADS = Executors.newCachedThreadPool();

  private final ProxyManager<Integer> buckets;
  private final int keys;
  private final long end;
  private final LongAdder admitted = new LongAdder();

  private Peer(ProxyManager<Integer> buckets, int keys, long millis) {
    this.buckets = buckets;
    this.keys = keys;
    this.end = System.nanoTime() + millis * 1_000_000;
  }

  /** Serves the benchmark until its input closes. */
  public static void main(String[] arguments) {
    ClientConfig config = new ClientConfig().setProperty("hazelcast.logging.type", "none");
    config.getNetworkConfig().addAddress(arguments[0]).getAutoDetectionConfig().setEnabled(false);
    config.getMetricsConfig().setEnabled(false);
    try {
      IMap<Integer, byte[]> map = HazelcastClient.newHazelcastClient(config).getMap("bucket4j");
      ProxyManager<Integer> buckets =
          Bucket4jHazelcast.entryProcessorBasedBuilder(map)
              .expirationAfterWrite(
                  ExpirationAfterWriteStrategy.fixedTimeToLive(Duration.ofHours(1)))
              .build();
      for (Scanner in = new Scanner(System.in); in.hasNext(); ) {
        String mode = in.next();
        int callers = in.nextInt();
        System.out.println(new Peer(buckets, in.nextInt(), in.nextLong()).load(mode, callers));
      }
    } catch (RuntimeException error) {
      error.printStackTrace();
    }
    System.exit(0);
  }

  private long load(String mode, int callers) {
    AsyncBucketProxy batching =
        buckets.asAsync().builder().withOptimization(Optimizations.batching())
            .build(0, () -> READY_LIMIT);
    CompletableFuture<?>[] all = new CompletableFuture<?>[callers];
    for (int i = 0; i < callers; i++) {
      CompletableFuture<Void> done = new CompletableFuture<>();
      switch (mode) {
        case "threads" -> done.completeAsync(this::callAndWait, THREADS);
        case "batching" -> callAgain(key -> batching, done);
        default -> callAgain(key -> buckets.asAsync().getProxy(key, () -> READY_LIMIT), done);
      }
      all[i] = done;
    }
    CompletableFuture.allOf(all).join();
    return admitted.sum();
  }

  private Void callAndWait() {
    while (System.nanoTime() < end) {
      count(buckets.getProxy(anyKey(), () -> LIMIT).tryConsumeAndReturnRemaining(1));
    }
    return null;
  }

  private void callAgain(IntFunction<AsyncBucketProxy> bucket, CompletableFuture<Void> done) {
    // An answer that is ready is taken in this loop, as a callback would deepen the stack.
    while (System.nanoTime() < end) {
      CompletableFuture<ConsumptionProbe> answer =
          bucket.apply(anyKey()).tryConsumeAndReturnRemaining(1);
      if (!answer.isDone()) {
        answer.whenComplete((probe, error) -> {
          if (error == null) {
            count(probe);
            callAgain(bucket, done);
          } else {
            done.completeExceptionally(error);
          }
        });
        return;
      }
      count(answer.join());
    }
    done.complete(null);
  }

  private int anyKey() {
    return ThreadLocalRandom.current().nextInt(keys);
  }

  private void count(ConsumptionProbe probe) {
    admitted.add(probe.isConsumed() ? 1 : 0);
  }
}
