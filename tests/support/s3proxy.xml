<project>
  <modelVersion>4.0.0</modelVersion>
  <groupId>tracelake</groupId>
  <artifactId>s3-server</artifactId>
  <version>1</version>
  <dependencies>
    <dependency><groupId>org.gaul</groupId><artifactId>s3proxy</artifactId><version>4.1.0</version></dependency>
    <!-- Maven would take an older one from another of its dependencies. -->
    <dependency><groupId>com.fasterxml.jackson.core</groupId><artifactId>jackson-annotations</artifactId><version>2.22</version></dependency>
  </dependencies>
</project>
