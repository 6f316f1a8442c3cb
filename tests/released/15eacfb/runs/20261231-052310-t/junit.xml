<?xml version='1.0' encoding='utf-8'?>
<testsuites name="pytest-rig">
  <testsuite name="t" tests="4" failures="0" errors="0" skipped="1" time="3.225">
    <properties>
      <property name="run" value="2026-12-31 05:23 UTC, 4 s, pytest-rig 0.1.0" />
      <property name="seed" value="1" />
      <property name="command" value="pytest rigtests -q -p no:cacheprovider --rig=t --rig-gate=gate_release --rig-seed=1" />
      <property name="verdict" value="pass: 3 pass, 1 known-failure (pre-existing)" />
      <property name="release" value="not-shown" />
      <property name="gates passed" value="gate_r, gate_cost, gate_release" />
      <property name="gates not run" value="gate_b, gate_t, gate_scenarios, gate_router, gate_g, cell_a, cell_b, cell_c, cell_d, cell_e, cell_f, gate_perf, gate_quality, gate_modes, gate_soak, gate_promote" />
      <property name="note 1" value="known-failure: the baseline fails in the same way (test_shared)" />
      <property name="note 2" value="pre-existing: the baseline shares this failure, so it is no regression (test_shared)" />
      <property name="candidate, baseline" value="build b0-0c1e57098; llama-server sha256 ecb8764c5535 (libraries 9b81a899)" />
      <property name="model" value="tiny.gguf, 2 MiB, sampled sha256 4303a0022ca5" />
      <property name="host local" value="AMD EPYC, x86_64, 2 cores, Linux 7.3.0-fc-v793, no GPU" />
    </properties>
    <testcase classname="rigtests.test_it" name="test_prefill[rig=t]" time="0.934">
      <properties>
        <property name="verdict" value="pass" />
        <property name="prompt_tokens" value="96.0" />
        <property name="prefill_rate" value="7405.693127" />
        <property name="ttft" value="0.016362" />
        <property name="decode_rate" value="930.174873" />
        <property name="reuse" value="0.989583" />
        <property name="reprefilled" value="1.0" />
        <property name="warm_ttft" value="0.004004" />
        <property name="graphs_reused" value="31.0" />
        <property name="context_shifts" value="0.0" />
        <property name="evictions" value="0.0" />
        <property name="least_free_mib[host]" value="23112.578" />
        <property name="peak_used_mib[host]" value="990.145" />
        <property name="host_growth_mib[host]" value="17.871" />
        <property name="swap_growth_mib[host]" value="0.0" />
        <property name="rss_mib[server]" value="29.688" />
        <property name="pinned_mib[server]" value="0.0" />
        <property name="swapped_mib[server]" value="0.0" />
      </properties>
    </testcase>
    <testcase classname="rigtests.test_it" name="test_shared[rig=t]" time="0.429">
      <properties>
        <property name="verdict" value="known-failure" />
        <property name="cause" value="assertion" />
        <property name="pre_existing" value="true" />
        <property name="least_free_mib[host]" value="23112.578" />
        <property name="peak_used_mib[host]" value="990.145" />
        <property name="host_growth_mib[host]" value="17.871" />
        <property name="swap_growth_mib[host]" value="0.0" />
        <property name="rss_mib[server]" value="29.688" />
        <property name="pinned_mib[server]" value="0.0" />
        <property name="swapped_mib[server]" value="0.0" />
      </properties>
      <skipped message="known-failure (pre-existing): the baseline fails in the same way" type="assertion">the baseline fails in the same way
assertion: planted in both
    assert not 1
     +  where 1 = &lt;llama-server (candidate)&gt;.slots</skipped>
      <system-out>pre-existing: the baseline shares this failure, so it is no regression</system-out>
    </testcase>
    <testcase classname="rigtests.test_gate_cost" name="test_no_costlier_than_the_baseline[rig=t]" time="1.811">
      <properties>
        <property name="verdict" value="pass" />
        <property name="graphs_built[decode]" value="0.0" />
        <property name="graph_splits[prefill]" value="1.0" />
        <property name="graph_splits[decode]" value="1.0" />
        <property name="model_mib[host]" value="1.61" />
        <property name="kv_mib[host]" value="2.0" />
        <property name="compute_mib[host]" value="3.26" />
        <property name="peak_rss_mib[server]" value="29.671875" />
        <property name="least_free_mib[host]" value="23106.746" />
        <property name="peak_used_mib[host]" value="995.977" />
        <property name="host_growth_mib[host]" value="23.703" />
        <property name="swap_growth_mib[host]" value="0.0" />
        <property name="rss_mib[server]" value="29.727" />
        <property name="pinned_mib[server]" value="0.0" />
        <property name="swapped_mib[server]" value="0.0" />
      </properties>
    </testcase>
    <testcase classname="rigtests.test_gate_release" name="test_the_candidate_can_do_all_that_the_baseline_can[rig=t]" time="0.051">
      <properties>
        <property name="verdict" value="pass" />
      </properties>
    </testcase>
  </testsuite>
</testsuites>
