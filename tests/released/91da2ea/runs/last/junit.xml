<?xml version='1.0' encoding='utf-8'?>
<testsuites name="pytest-rig">
  <testsuite name="t" tests="3" failures="1" errors="0" skipped="1" time="1.684">
    <properties>
      <property name="run" value="2026-12-27 11:10 UTC, 2 s, pytest-rig 0.1.0" />
      <property name="seed" value="180058338" />
      <property name="command" value="pytest -q --rig=t --rig-out=runs/last rigtests" />
      <property name="verdict" value="fail: 1 fail, 1 pass, 1 skipped" />
      <property name="partial gates" value="gate_r (2 of 3 ran)" />
      <property name="gates not run" value="gate_b, gate_t, gate_scenarios, gate_g, cell_a, cell_b, cell_c, cell_d, cell_e, cell_f, gate_perf, gate_quality, gate_modes, gate_promote" />
      <property name="candidate" value="build b0-0c1e57098; ggml-rpc-server sha256 4b784bd2af11 (libraries e58bf178); llama-server sha256 ecb8764c5535 (libraries 7d99daed)" />
      <property name="model" value="m.gguf, 2 MiB, sampled sha256 ae3b487b49bf" />
      <property name="host local" value="Intel(R) Xeon(R) Processor @ 2.00GHz, x86_64, 2 cores, Linux 7.3.0-fc-v793, no GPU" />
    </properties>
    <testcase classname="rigtests.test_it" name="test_prefill[rig=t]" time="1.494">
      <properties>
        <property name="verdict" value="pass" />
        <property name="prompt_tokens" value="96.0" />
        <property name="prefill_rate" value="5172.135122" />
        <property name="ttft" value="0.028879" />
        <property name="decode_rate" value="220.241679" />
        <property name="reuse" value="0.989583" />
        <property name="reprefilled" value="1.0" />
        <property name="warm_ttft" value="0.01037" />
        <property name="context_shifts" value="0.0" />
        <property name="evictions" value="0.0" />
        <property name="least_free_mib[host]" value="22972.16" />
        <property name="peak_used_mib[host]" value="1130.562" />
        <property name="host_growth_mib[host]" value="15.512" />
        <property name="swap_growth_mib[host]" value="0.0" />
        <property name="rss_mib[w1]" value="12.957" />
        <property name="pinned_mib[w1]" value="0.0" />
        <property name="swapped_mib[w1]" value="0.0" />
        <property name="rss_mib[server]" value="25.223" />
        <property name="pinned_mib[server]" value="0.0" />
        <property name="swapped_mib[server]" value="0.0" />
      </properties>
    </testcase>
    <testcase classname="rigtests.test_it" name="test_fails[rig=t]" time="0.167">
      <properties>
        <property name="verdict" value="fail" />
        <property name="cause" value="assertion" />
      </properties>
      <failure message="fail: assertion: planted" type="assertion">assertion: planted
    assert False</failure>
    </testcase>
    <testcase classname="rigtests.test_it" name="test_skips[rig=t]" time="0.023">
      <properties>
        <property name="verdict" value="skipped" />
      </properties>
      <skipped message="skipped: no reason" type="skipped">no reason</skipped>
    </testcase>
  </testsuite>
</testsuites>
