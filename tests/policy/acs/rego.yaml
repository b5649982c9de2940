agent_control_specification_version: 0.4.0-alpha.1
policies:
  support: {type: rego, bundle: rego}
intervention_points:
  input:
    policy_target: $.input
    policy: {id: support, query: data.support.run_input}
  pre_tool_call:
    policy_target: $.tool_call.args
    policy: {id: support, query: data.support.tool_call}
