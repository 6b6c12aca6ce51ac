//! The cases. Each takes a [`Bed`] and panics if the provider falls short.

pub mod atomics;
pub mod endings;
pub mod files;
pub mod leases;
pub mod messages;
pub mod notifications;
pub mod processes;
pub mod regions;
pub mod tensors;
pub mod transfers;
pub mod waiting;

use ferrywire::{Block, ErrorKind, Region, Result};
use ferrywire_test_support::process::eventually;

use crate::{Bed, all_blank, whole};

/// Calls one of this crate's macros with the list of cases.
#[doc(hidden)]
#[macro_export]
macro_rules! with_cases {
    ($callback:ident) => {
        $crate::$callback! {
            transfers: [
                every_size_is_written_and_read_at_odd_offsets,
                either_side_moves_scattered_blocks,
                a_batch_far_deeper_than_any_queue_arrives_whole,
                registered_and_allocated_memory_mix,
                an_engine_connects_to_itself,
                blocks_merge_only_when_adjacent_on_both_sides,
                empty_batches_blocks_and_regions_move_nothing,
                a_put_takes_unregistered_bytes_before_it_returns,
                a_write_has_landed_when_it_succeeds,
                a_destination_refilled_on_completion_stays_as_refilled,
                counters_tell_what_each_peer_moved,
            ]
            waiting: [
                a_transfer_ends_whether_polled_awaited_or_left_alone,
                a_pending_future_is_woken,
                a_wait_that_times_out_leaves_the_transfer_running,
                many_threads_share_one_peer,
                full_queues_hold_transfers_back_and_fail_none,
                small_work_does_not_wait_behind_a_huge_transfer,
                a_flush_ends_after_everything_before_it,
            ]
            notifications: [
                a_notification_follows_its_data_once,
                after_a_reads_notification_the_owner_may_reuse_the_source,
                bare_notifications_keep_their_order,
                a_notification_may_reach_its_limit_but_not_pass_it,
                nothing_follows_a_transfer_that_did_not_succeed,
                with_notifications_off_data_still_moves,
                a_signal_follows_its_data,
                an_empty_transfer_still_signals_and_notifies,
            ]
            atomics: [
                each_atomic_gives_the_old_value_and_spares_its_neighbours,
                peers_and_the_owner_never_lose_or_repeat_an_add,
                a_misaligned_or_outlying_atomic_is_refused,
            ]
            messages: [
                messages_of_every_size_arrive_whoever_comes_first,
                a_small_send_needs_no_receive_and_a_large_one_waits_for_it,
                messages_match_by_peer_and_tag_in_order,
                a_short_receive_takes_a_prefix_and_says_so,
                a_cancelled_receive_leaves_the_message_to_the_next,
                a_receive_that_is_taken_back_is_no_failure,
                a_cancelled_send_that_nobody_receives_ends,
            ]
            regions: [
                regions_are_found_by_name_once_they_exist,
                a_read_only_region_is_read_but_never_changed,
                a_batch_with_one_bad_block_moves_nothing,
                overlapping_registrations_close_independently,
                an_old_key_opens_no_new_region_at_the_same_address,
                only_the_right_token_connects,
            ]
            endings: [
                a_cancelled_transfer_goes_quiet_and_spares_the_others,
                a_cancel_that_races_completion_notifies_only_on_success,
                memory_lives_until_its_transfer_ends_whatever_is_dropped,
                a_region_closed_under_load_takes_no_more_and_spares_the_others,
                a_region_closed_under_its_own_read_takes_no_more,
                a_peer_closed_under_load_lands_no_more_and_spares_the_others,
                closing_an_engine_ends_every_wait_at_both_ends,
            ]
            leases: [
                a_lease_ends_with_its_write_or_read_and_serves_only_one,
                a_lease_closed_under_load_takes_no_more_and_spares_the_others,
                a_read_whose_lease_is_closed_never_succeeds_with_later_bytes,
                a_frozen_writer_whose_lease_is_closed_lands_nothing_on_waking,
            ]
            tensors: [
                strided_shards_are_read_and_written_in_either_order_of_rows,
                a_transfer_that_races_an_update_moves_one_version_or_fails,
                an_update_outlasts_a_frozen_reader_or_writer_which_then_fails,
            ]
            files: [
                either_side_or_both_may_be_a_file,
                a_files_transfer_that_is_ended_under_load_lands_no_more,
            ]
            processes: [
                a_killed_peer_fails_its_transfers_promptly_and_may_restart,
                a_frozen_peer_is_lost_after_the_timeout_and_a_busy_one_is_not,
                a_frozen_writer_that_is_closed_lands_nothing_on_waking,
                a_frozen_writers_stale_key_fails_only_its_own_transfers,
                a_forked_child_neither_harms_its_parent_nor_hides_its_death,
                connections_leak_nothing_and_idle_ones_cost_no_cpu,
                a_process_exits_cleanly_in_mid_transfer,
            ]
        }
    };
}

with_cases!(list_all);

/// The first `len` bytes so many times over that the transfer outlasts any case.
pub(crate) fn endless(len: u64) -> Vec<Block> {
    vec![whole(len)[0]; (len / 8).clamp(200_000, 400_000) as usize]
}

/// Gives bytes that should never come the time to come.
fn let_stragglers_land(bed: &Bed) {
    std::thread::sleep(bed.budget.silence / 30);
}

#[track_caller]
fn assert_stays_blank(bed: &Bed, region: &Region) {
    let_stragglers_land(bed);
    assert!(all_blank(region), "bytes landed in {:?} after it had gone quiet", region.name());
}

/// Closes, and again after a `Timeout`: a busy machine may hold a mapping peer inside its copy.
#[track_caller]
fn close_patiently(close: impl Fn() -> Result<()>) {
    eventually("the close succeeds", || match close() {
        Ok(()) => true,
        Err(error) if error.kind() == ErrorKind::Timeout => false,
        Err(error) => panic!("closing failed: {error}"),
    });
}
