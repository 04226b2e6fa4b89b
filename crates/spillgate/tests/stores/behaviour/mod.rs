//! What every store must do. Each function here is a test, given a fresh [`Bed`](crate::bed::Bed).

pub mod algorithms;
pub mod budgets;
#[cfg(feature = "calendar")]
pub mod calendars;
pub mod concurrency;
pub mod operations;
pub mod sets;
pub mod settling;
pub mod waiting;

/// Makes a test of each listed function, and passes it `$argument`.
macro_rules! tests {
    (@module $attributes:tt $argument:expr; $module:tt $($name:ident)*) => {
        $(tests!(@one $attributes $argument; $module $name);)*
    };
    (@one [$(#[$attribute:meta])*] $argument:expr; [$($module:ident)::+] $name:ident) => {
        #[tokio::test]
        $(#[$attribute])*
        async fn $name() {
            crate::$($module)::+::$name($argument).await;
        }
    };
    ($attributes:tt $argument:expr; $($($module:ident)::+ { $($name:ident)* })*) => {
        $(tests!(@module $attributes $argument; [$($module)::+] $($name)*);)*
    };
}

/// The suite, on the bed that `$bed` makes. A function left out of this list is dead code, which
/// the lints refuse.
macro_rules! behaviour_suite {
    ($(#[$attribute:meta])* bed = $bed:expr) => {
        tests! { [#[cfg(feature = "calendar")] $(#[$attribute])*] $bed;
            behaviour::calendars {
                windows_follow_leap_days_and_clock_changes
                a_turn_is_booked_in_the_month_that_it_falls_in
            }
        }
        tests! { [$(#[$attribute])*] $bed;
            behaviour::algorithms {
                fifty_requests_around_a_minute_boundary
                an_even_client_at_the_limit_is_never_rejected
                a_leaky_bucket_spaces_requests_without_drift
                an_idle_bucket_holds_exactly_its_burst
                a_bucket_passes_its_burst_and_its_refill_in_one_period
                a_bucket_in_steady_use_keeps_its_remainders
                interval_refill_arrives_at_multiples_of_the_period
                a_slot_counts_until_its_latest_hit_expires
                a_window_does_not_carry_into_the_next
                the_wait_counts_the_cost_and_the_partial_token
                a_retry_passes_at_the_stated_time_and_not_a_tick_sooner
                a_cost_above_the_capacity_never_passes
                a_limit_of_zero_rejects_everything
                a_century_of_idling_overflows_nothing
                a_clock_that_steps_back_grants_nothing
            }
            behaviour::budgets {
                parallel_estimates_cannot_overspend_and_the_rest_comes_back
                a_slow_call_gets_its_rest_back_from_a_bucket
                settling_late_credits_no_later_window
                settling_never_lets_a_bucket_pass_its_burst
                a_waiter_that_a_pause_sends_back_pays_once
                requests_and_tokens_are_reserved_together
                a_trace_of_llm_calls_is_charged_as_the_books_say
                a_ban_outlasts_the_window_and_is_not_extended
                only_the_limit_that_was_exceeded_bans
                after_a_pause_a_bucket_resumes_evenly
                after_a_pause_a_window_passes_no_more_than_its_count
                a_pause_holds_back_a_turn_that_was_already_booked
            }
            behaviour::concurrency {
                a_freed_slot_is_usable_at_once
                a_live_slot_outlasts_its_timeout
            }
            behaviour::operations {
                peeks_rejections_and_cost_zero_leave_no_trace
                reading_a_debt_does_not_cancel_it
                a_boundless_debt_stays_a_debt
                a_refund_never_credits_a_later_window
                a_receipt_gives_back_no_more_than_its_own_charge
                one_refill_is_not_credited_to_two_refunds
                a_refund_finds_its_own_entry_or_else_the_newest
                usage_is_kept_when_the_limit_changes
                plans_share_usage_and_names_do_not
                a_value_and_its_text_are_one_key
                a_batch_is_decided_in_order
                racing_callers_get_exactly_the_limit
            }
            behaviour::sets {
                a_blocked_user_does_not_drain_a_shared_limit
                each_limit_has_its_own_cost_and_the_longest_wait_is_reported
                requests_on_the_same_key_must_fit_together
                impossible_sets_are_refused_uncharged
                a_delayed_request_counts_from_when_it_goes_ahead
                one_users_wait_does_not_stall_a_shared_bucket
                a_standing_queue_does_not_fill_a_shared_bucket
                one_deadline_holds_for_the_whole_set
                one_users_burst_costs_a_shared_limit_only_what_passed
                racing_sets_never_exceed_either_limit
            }
            behaviour::settling {
                slow_calls_at_half_the_limit_are_never_rejected
                more_estimates_than_a_key_has_marks_lose_little
                settling_leaves_a_bucket_as_the_real_costs_would_have
                other_refunds_take_nothing_from_an_estimate
                an_estimate_that_waited_for_another_limit_is_settled_in_full
            }
            behaviour::waiting {
                waiters_leave_in_order_at_the_earliest_time
                a_large_cost_is_not_starved
                a_wait_past_its_deadline_fails_at_once_uncharged
                max_delay_keeps_a_leaky_queue_to_its_burst
                the_last_waiter_gives_its_turn_back
                those_behind_a_waiter_that_leaves_move_up_in_order
                a_dear_waiter_moves_up_by_what_the_leaver_cost
                raising_a_limit_moves_waiters_up_ahead_of_newcomers
                a_waiter_that_moved_up_is_refunded_for_the_turn_that_it_used
                a_turn_that_others_share_is_not_lost_when_its_waiter_leaves
                a_set_waits_for_its_slowest_limit
            }
        }
    };
}
