use ferrywire_test_support::{constants, fields, headers::check};

use super::sys::*;

#[test]
fn bindings_match_the_installed_headers() {
    // No size is compared: later releases add fields, which they read only if a mask names them.
    let checks = [
        fields! { "";
            ucp_params_t { field_mask features mt_workers_shared }
            ucp_worker_params_t { field_mask thread_mode flags }
            ucp_err_handler_t { cb arg }
            ucp_ep_params_t { field_mask address err_mode err_handler }
            ucp_mem_map_params_t { field_mask address length }
            ucp_mem_attr_t { field_mask address length mem_type }
            ucp_tag_recv_info_t { length }
            ucp_request_param_t { op_attr_mask flags cb user_data memory_type memh }
        },
        format!("CHECK(sizeof(ucs_status_t) == {});\n", size_of::<ucs_status_t>()),
        constants! {
            UCS_OK UCS_ERR_INVALID_PARAM UCS_ERR_BUSY UCS_ERR_NOT_CONNECTED UCS_ERR_CONNECTION_RESET
            UCS_ERR_LAST UCP_PARAM_FIELD_FEATURES UCP_PARAM_FIELD_MT_WORKERS_SHARED UCP_FEATURE_TAG
            UCP_FEATURE_RMA UCP_FEATURE_WAKEUP UCP_WORKER_PARAM_FIELD_THREAD_MODE
            UCP_WORKER_PARAM_FIELD_FLAGS UCP_WORKER_FLAG_IGNORE_REQUEST_LEAK
            UCS_THREAD_MODE_SERIALIZED UCP_EP_PARAM_FIELD_REMOTE_ADDRESS
            UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE UCP_EP_PARAM_FIELD_ERR_HANDLER
            UCP_ERR_HANDLING_MODE_PEER UCP_EP_CLOSE_FLAG_FORCE UCP_MEM_MAP_PARAM_FIELD_ADDRESS
            UCP_MEM_MAP_PARAM_FIELD_LENGTH UCP_MEM_ATTR_FIELD_ADDRESS UCP_MEM_ATTR_FIELD_LENGTH
            UCP_MEM_ATTR_FIELD_MEM_TYPE UCS_MEMORY_TYPE_HOST UCP_OP_ATTR_FIELD_CALLBACK
            UCP_OP_ATTR_FIELD_USER_DATA UCP_OP_ATTR_FIELD_FLAGS UCP_OP_ATTR_FIELD_MEMORY_TYPE
            UCP_OP_ATTR_FIELD_MEMH UCP_OP_ATTR_FLAG_NO_IMM_CMPL UCS_LOG_LEVEL_FATAL
            UCS_LOG_LEVEL_WARN UCS_LOG_FUNC_RC_STOP UCS_LOG_FUNC_RC_CONTINUE
        },
    ];
    check("libucx-dev", &["ucp/api/ucp.h", "ucs/debug/log_def.h"], &[], &checks.concat());
}
