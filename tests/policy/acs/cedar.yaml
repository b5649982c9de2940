agent_control_specification_version: 0.4.0-alpha.1
policies:
  support: {type: cedar, policy_path: support.cedar}
tools:
  refund: {}
intervention_points:
  input:
    policy_target: $.input
    policy: {id: support}
  pre_tool_call:
    policy_target: $.tool_call.args
    tool_name_from: $.tool_call.name
    policy: {id: support}
